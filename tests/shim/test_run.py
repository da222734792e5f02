"""`algoperf-shim run` and `list`, as a user meets them."""

import json
import struct
from pathlib import Path

import pytest
from tensorboardX.proto.event_pb2 import Event

from algoperf_shim.runner.store.folders import claim

from ..support import TOY_FILE, python, read_csv

TRIAL = Path("experiments/nadamw/digits_jax/trial_1")

# Written as the leaderboard's entries are: for the official harness, with no shared step.
ENTRY = """
import jax
from algoperf import jax_sharding_utils, spec
from .constants import RATE

def get_batch_size(workload_name):
    raise ValueError(workload_name)

def init_optimizer_state(workload, params, model_state, hyperparameters, rng):
    assert hyperparameters is None
    return {"calls": 0}, None

def data_selection(workload, queue, *_):
    return jax_sharding_utils.shard_along_batch_dim(next(queue))

def update_params(workload, current_param_container, current_params_types, model_state,
                  hyperparameters, batch, loss_type, optimizer_state, eval_results, global_step,
                  rng):
    assert optimizer_state[0]["calls"] == global_step
    if global_step == 8:
        raise spec.TrainingCompleteError("[bold]enough")

    def loss(params):
        logits, _ = workload.model_fn(params, batch, None, spec.ForwardPassMode.TRAIN, rng, True)
        return workload.loss_fn(batch["targets"], logits)["summed"]

    grads = jax.grad(loss)(current_param_container)
    params = jax.tree.map(lambda p, g: p - RATE * g, current_param_container, grads)
    return ({"calls": global_step + 1}, None), params, model_state
"""


def tensorboard_steps(folder, tag):
    (path,) = folder.glob("events.out.tfevents.*")
    data, steps = path.read_bytes(), []
    while data:  # A record is its length, a checksum, the event, and another checksum.
        (length,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
        steps += [event.step for value in event.summary.value if value.tag == tag]
    return steps


@pytest.mark.devices
def test_the_default_run_reaches_its_target_and_writes_the_official_files(shim):
    assert "target reached" in shim("run")
    evaluations = read_csv(TRIAL / "eval_measurements.csv")
    assert evaluations[0]["global_step"] == "1"
    assert float(evaluations[-1]["validation/accuracy"]) > 0.95
    assert evaluations[-1]["score"] == evaluations[-1]["accumulated_submission_time"]
    assert {"train/loss", "test/accuracy", "total_duration", "preemption_count"} <= set(
        evaluations[0]
    )
    assert {"loss", "grad_norm", "validation/loss"} <= set(read_csv(TRIAL / "measurements.csv")[0])
    assert tensorboard_steps(TRIAL, "validation/accuracy") == [
        int(e["global_step"]) for e in evaluations
    ]
    assert json.loads((TRIAL / "flags_0.json").read_text())["workload"] == "digits"
    assert json.loads((TRIAL / "meta_data_0.json").read_text())["workload.step_hint"] == 1000


@pytest.mark.slow
@pytest.mark.once
def test_a_slice_of_trials_with_an_override_and_a_rerun_from_hparams_json(shim):
    common = ("run", "--max_global_steps=5", "--rng_seed=3")
    shim(
        *common,
        "--num_tuning_trials=5",
        "--hparam_start_index=1",
        "--hparam_end_index=3",
        "--hparam",
        "beta1=.5",
    )
    assert sorted(p.name for p in TRIAL.parent.glob("trial_*")) == ["trial_2", "trial_3"]
    third = TRIAL.with_name("trial_3")
    configuration = json.loads((third / "hparams.json").read_text())
    assert configuration["beta1"] == 0.5 and "one_minus_beta1" not in configuration

    shim(*common, f"--tuning_search_space={third}/hparams.json")  # Gets the next free name.
    again = read_csv("experiments/nadamw_2/digits_jax/trial_1/eval_measurements.csv")
    assert again[-1]["test/loss"] == read_csv(third / "eval_measurements.csv")[-1]["test/loss"]


@pytest.mark.slow
@pytest.mark.once
def test_an_entry_for_the_official_harness_runs_and_resumes(shim, tmp_path):
    entry = tmp_path / "my entry"
    entry.mkdir()
    (entry / "submission.py").write_text(ENTRY)
    (entry / "constants.py").write_text("RATE = 0.005")
    command = ("run", f"--submission_path={entry}/submission.py")
    assert "no batch size for digits; using 64" in shim(*command, "--max_global_steps=4")
    assert "Trial 1: [bold]enough" in shim(*command, "--resume_last_run")
    rows = read_csv("experiments/my entry/digits_jax/trial_1/eval_measurements.csv")
    assert [row["global_step"] for row in rows] == ["1", "4", "9"]
    assert float(rows[-1]["validation/loss"]) < float(rows[0]["validation/loss"])


def test_a_users_workload_that_runs_out_of_time_is_not_evaluated_late(shim, tmp_path):
    (tmp_path / "hurried.py").write_text(
        "from tests.toy import Toy\nclass Hurried(Toy):\n    max_allowed_runtime_sec = 1e-9"
    )
    assert "out of time" in shim("run", "--workload=hurried.py")
    assert not Path("experiments/nadamw/hurried_jax/trial_1/eval_measurements.csv").exists()


def test_a_diverged_trial_says_so(shim):
    flags = (
        "--submission_path=momentum",
        "--hparam=learning_rate=1e30",
        "--hparam=max_consecutive_skips=5",
    )
    printed = shim("run", *flags)
    assert "diverged" in printed and "were all skipped" in printed


@pytest.mark.slow
@pytest.mark.once
def test_an_experiment_is_kept_unless_overwriting_is_asked_for_and_can_succeed(shim):
    command = ("run", "--experiment_name=nadamw", f"--workload={TOY_FILE}", "--max_global_steps=1")
    shim(*command)
    note = Path("experiments/nadamw/toy_jax/note")
    note.touch()
    assert "--overwrite" in shim(*command, status=2)
    shim(*command, "--overwrite", "--hparam=grad_clip=0", status=2)
    with claim(note.parent, resume=True, overwrite=False):
        assert "Another run is using" in shim(*command, "--overwrite", status=2)
    assert note.exists()
    shim(*command, "--overwrite", "--nosave_checkpoints")
    assert not note.exists() and not list(note.parent.rglob("checkpoint_*"))


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("rnu", "Did you mean run?"),
        ("run digits", "Unexpected argument 'digits'"),
        ("run --workload=digit", "Did you mean digits?"),
        ("run --worklod=digits", "Did you mean: workload"),
        ("run --submission_path=submissions/nadam.py", "Did you mean nadamw?"),
        (f"run --submission_path={TOY_FILE}", "define init_optimizer_state"),
        ("run --framework=pytorch", "one of <jax>"),
        ("run --max_global_steps=0", "max_global_steps"),
        ("run --tuning_search_space=none.json", "none.json can't be read"),
        ("run --tuning_ruleset=self --tuning_search_space=x.json", "Remove --tuning_search_space"),
        ("run --hparam_start_index=7", "select none"),
        ("run --hparam=learning_rate", "needs KEY=VALUE"),
        ("run --hparam=learnin_rate=1", "nearest known key is 'learning_rate'"),
        ("run --resume_last_run --overwrite", "Keep one"),
        ("run --experiment_name=../x", "leads outside"),
        ("run --workload=mnist --data_dir=nowhere", "train-images-idx3-ubyte.gz is missing"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(shim, tmp_path, argv, message):
    assert message in shim(*argv.split(), status=2)
    assert not list(tmp_path.iterdir())


def test_list_and_help(shim):
    printed = shim("list")
    assert all(word in printed for word in ("nesterov.json", "beta2=", "grad_clip", "shakespeare"))
    assert "Decay of the momentum." in shim("list", "momentum")
    assert "--hparam_end_index" in shim("run", "--help")


def test_it_runs_as_a_module():
    assert "COMMAND" in python("-m", "algoperf_shim")


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.optimized
def test_mnist_reaches_its_target(shim, data_dir):
    assert "target reached" in shim("run", "--workload=mnist", f"--data_dir={data_dir}")


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["nadamw_baselinev05", "muon"])
def test_the_leaderboards_own_entries_run_unmodified(shim, leaderboard, entry):
    path = leaderboard / "submissions/self_tuning" / entry / "submission.py"
    shim("run", f"--submission_path={path}", "--max_global_steps=100")
    rows = read_csv(f"experiments/{entry}/digits_jax/trial_1/eval_measurements.csv")
    assert float(rows[-1]["validation/loss"]) < 0.8 * float(rows[0]["validation/loss"])
