"""A run always ends, says why, and loses nothing on the way."""

import json
import struct
from pathlib import Path

import pytest
from tensorboardX.record_writer import masked_crc32c

from algoperf_shim.runner.plan.loading import load_submission
from algoperf_shim.runner.plan.options import Options
from algoperf_shim.runner.plan.tuning import adapt_to_workload
from algoperf_shim.runner.store import checkpoint
from algoperf_shim.runner.store.folders import claim
from algoperf_shim.runner.store.logger import MetricsLogger
from algoperf_shim.runner.trial import clock

from ..line import Line
from ..support import ROOT, TOY_FILE, assert_close, read_csv

LINE = ROOT / "tests" / "line.py"
RUN = ("run", f"--workload={LINE}", "--experiment_name=a")
TRIAL = Path("experiments/a/line_jax/trial_1")
OLD_ENTRY = """
import jax
from {package} import spec
def get_batch_size(name): return 4
def init_optimizer_state(*_): return (), None
def data_selection(workload, queue, *_): return next(queue)
def update_params(batch, **_): jax.pmap(lambda x: x)(batch["inputs"].repeat(9, 0))
"""
# It compiles for a long time at the first step that a process takes.
SLOW_COMPILE = """
import jax
from submissions.nadamw import data_selection, get_batch_size

def init_optimizer_state(*_):
    return {}, jax.jit(lambda: NOW.append(100) or 1)

def update_params(current_param_container, optimizer_state, **_):
    NOW.append(1)
    optimizer_state[1]()
    return optimizer_state, current_param_container, None
"""


def outcome():
    return json.loads((TRIAL / "outcome.json").read_text())


def test_overwriting_waits_until_the_new_run_has_taken_a_step(shim):
    shim(*RUN, "--max_global_steps=5")
    before = {path: path.read_bytes() for path in TRIAL.iterdir()}
    bad = ("--batch_size=32", "--hparam=grad_accumulation_steps=5")
    assert "grad_accumulation_steps" in shim(*RUN, "--overwrite", *bad, status=2)
    assert {path: path.read_bytes() for path in TRIAL.iterdir()} == before
    shim(*RUN, "--overwrite", "--max_global_steps=2")
    assert [r["global_step"] for r in read_csv(TRIAL / "eval_measurements.csv")] == ["1", "2"]
    assert not (TRIAL / "checkpoint_5.zip").exists() and not (TRIAL / "flags_1.json").exists()


def test_what_a_killed_overwrite_left_is_not_resumed(tmp_path):
    (tmp_path / "trial_1").mkdir()
    (tmp_path / ".discarded").touch()
    with claim(tmp_path, resume=True, overwrite=False):
        assert not (tmp_path / "trial_1").exists()


@pytest.mark.slow
@pytest.mark.once
def test_a_self_tuning_run_keeps_its_values_when_it_is_resumed_with_a_hyperparameter(shim):
    run = ("run", f"--workload={TOY_FILE}", "--tuning_ruleset=self")
    shim(*run, "--experiment_name=whole", "--max_global_steps=6")
    shim(*run, "--experiment_name=cut", "--max_global_steps=3")
    resume = (*run, "--experiment_name=cut", "--max_global_steps=6", "--resume_last_run")
    assert "another dropout_rate" in shim(*resume, "--hparam=dropout_rate=0", status=2)
    shim(*resume, "--hparam=precision=float32")
    cut, whole = (Path(f"experiments/{name}/toy_jax/trial_1") for name in ("cut", "whole"))
    assert json.loads((cut / "hparams.json").read_text())["dropout_rate"] == 0.1
    assert_close(checkpoint.load_latest(cut).leaves, checkpoint.load_latest(whole).leaves)


def test_the_compile_is_charged_once_however_often_a_run_is_resumed(shim, monkeypatch):
    now = []
    monkeypatch.setattr("builtins.NOW", now, raising=False)
    monkeypatch.setattr(clock, "time", type("Time", (), {"perf_counter": lambda: sum(now)}))
    Path("slow.py").write_text(SLOW_COMPILE)
    for steps in (3, 6, 9):
        shim(*RUN, "--submission_path=slow.py", "--resume_last_run", f"--max_global_steps={steps}")
        assert outcome()["seconds"] == 100 + steps
    assert now.count(100) == 3


def test_a_run_stops_when_its_learning_rate_stays_at_0_and_says_why(shim):
    assert "The learning rate is 0 from step 40 on" in shim(*RUN)
    assert (outcome()["ending"], outcome()["steps"]) == ("schedule over", 50)
    assert "step limit" in shim(*RUN, "--resume_last_run", "--max_global_steps=60")


def test_a_run_whose_learning_rate_stays_above_0_goes_on(shim):
    Path("far.py").write_text(
        "from tests.line import Line\nclass Far(Line):\n    validation_target_value = 0.01"
    )
    keys = ("--hparam=end_factor=1", "--hparam=learning_rate=0.01")
    assert "target reached" in shim("run", "--workload=far.py", *keys)
    assert int(read_csv(next(Path().rglob("eval_measurements.csv")))[-1]["global_step"]) > 60


def test_a_shipped_dropout_rate_is_left_out_for_a_model_without_one(shim):
    for flags in ([], ["--tuning_ruleset=self", "--hparam=beta1=0.5"]):
        shim(*RUN, "--overwrite", "--max_global_steps=1", *flags)
        assert "dropout_rate" not in json.loads((TRIAL / "hparams.json").read_text())


@pytest.mark.parametrize(
    "options", [{"hparams": {"dropout_rate": 0.1}}, {"tuning_search_space": "mine.json"}]
)
def test_the_users_own_dropout_rate_is_never_left_out(options):
    configuration, config = {"dropout_rate": 0.1}, Options(tuning_ruleset="external", **options)
    assert (
        adapt_to_workload(configuration, config, load_submission("nadamw"), Line()) == configuration
    )


def test_a_huge_sample_is_refused_and_a_repeated_configuration_is_named(shim):
    fixed = {f"key{n}": {"feasible_points": [n]} for n in range(3000)}
    Path("huge.json").write_text(json.dumps(fixed))
    flags = ("--tuning_search_space=huge.json", "--num_tuning_trials=10000")
    assert "Run fewer trials" in shim(*RUN, *flags, status=2)
    Path("two.json").write_text('{"learning_rate": {"feasible_points": [0.1, 0.2]}}')
    flags = ("--tuning_search_space=two.json", "--max_global_steps=1", "--overwrite")
    assert "repeats" not in shim(*RUN, *flags, "--num_tuning_trials=2")
    assert "the 3 trials try only 2 configurations" in shim(*RUN, *flags, "--num_tuning_trials=3")


@pytest.mark.parametrize(
    ("package", "advice"),
    [("algorithmic_efficiency", "Import `algoperf` in place"), ("algoperf", "Replace `pmap`")],
)
def test_an_entry_for_the_old_api_is_told_what_to_change(shim, package, advice):
    Path("old.py").write_text(OLD_ENTRY.format(package=package))
    error = shim(*RUN, "--submission_path=old.py", status=2).partition("Error: ")[2]
    assert "before v1.0" in error and advice in error


def test_columns_that_appear_late_leave_earlier_rows_empty(tmp_path):
    rows = [{"loss": 1.5}, {'a/"b",\nc': 2.0}, {f"layer/{n}": n / 2 for n in range(300)}, {"z": 1}]
    logger = MetricsLogger(tmp_path)
    for step, row in enumerate(rows * 2):
        logger.append_scalar_metrics(row, step)
    written = (tmp_path / "measurements.csv").read_bytes()
    for step, got in enumerate(read_csv(tmp_path / "measurements.csv")):
        wanted = {**rows[step % 4], "global_step": step}
        assert len(got) == 304 and {k: float(v) for k, v in got.items() if v != ""} == wanted
    MetricsLogger(tmp_path, logger.rows)
    assert (tmp_path / "measurements.csv").read_bytes() == written


def test_events_have_tensorboards_checksums(tmp_path):
    MetricsLogger(tmp_path).append_scalar_metrics({"loss": 1.0}, 3)
    data, count = next(tmp_path.glob("events.*")).read_bytes(), 0
    while data:
        length, head = struct.unpack_from("<QI", data)
        (tail,) = struct.unpack_from("<I", data, 12 + length)
        assert (head, tail) == (masked_crc32c(data[:8]), masked_crc32c(data[12 : 12 + length]))
        data, count = data[16 + length :], count + 1
    assert count == 2
