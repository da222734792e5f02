"""Our submissions under the official runner, on MNIST."""

import copy
import gc
import json
import sys
from importlib import import_module
from pathlib import Path

import flax
import jax
import numpy as np
import pytest
from absl.testing import flagsaver
from flax.training import checkpoints

from algoperf_shim.runner.plan.loading import builtin_names, hparams_dir
from algoperf_shim.runner.trial import loop
from algoperf_shim.runner.trial.compiles import forget_compiles
from algoperf_shim.workloads import mnist
from submissions.core import step as shared_step
from submissions.core.features import diagnostics, evaluation

from .. import made_up_clock
from ..support import ROOT, assert_close, distance, read_csv, submission
from . import official
from .record import COUNTERPARTS, counterpart_module, counterpart_point

pytestmark = [pytest.mark.slow, pytest.mark.optimized]


@pytest.fixture(scope="module")
def splits(data_dir):
    return mnist.Workload().splits(data_dir)


@pytest.fixture
def run(splits, tmp_path, monkeypatch):
    """Calls the runner's `main`. Local arrays stand in for the data library's download."""
    cls = official.workload_class("mnist")

    def load(name, split, **_):
        part = splits[{"train[:50000]": "train", "train[50000:]": "validation"}.get(split, split)]
        # The runner normalises with a mean and deviation meant for pixels from 0 to 1.
        pixels = part["inputs"] * cls().train_stddev + cls().train_mean
        return official.runner.tf.data.Dataset.from_tensor_slices(
            {"image": pixels, "label": part["targets"]}
        )

    monkeypatch.setattr(import_module("tensorflow_datasets"), "load", load)
    for limit in ("eval_period_time_sec", "max_allowed_runtime_sec"):  # A busy machine is no fault.
        monkeypatch.setattr(cls, limit, 1e6)

    def call(path, name, steps, orbax=False, **flags):
        # What FLAX_USE_ORBAX_CHECKPOINTING sets. The runner resumes only with it off.
        flax.config.update("flax_use_orbax_checkpointing", orbax)
        monkeypatch.setattr(official.runner, "WORKLOADS", copy.deepcopy(official.REGISTRY))
        flags = {key: str(v) if key == "tuning_search_space" else v for key, v in flags.items()}
        with flagsaver.flagsaver(
            workload="mnist",
            submission_path=path,
            experiment_dir=str(tmp_path),
            experiment_name=name,
            max_global_steps=steps,
            rng_seed=1,
            **flags,
        ):
            official.runner.main(None)
        # Compiled functions keep their workload alive, and each workload holds copies of the data.
        for cache in (shared_step._jitted, evaluation.jitted, diagnostics._jitted):
            cache.cache_clear()
        forget_compiles()
        jax._src.api_util.donation_vector.cache_clear()  # `clear_caches` leaves this one full.
        gc.collect()
        folder = tmp_path / name / "mnist_jax" / "trial_1"
        return folder, checkpoints.restore_checkpoint(folder, None, steps)

    return call


@pytest.mark.parametrize("name", COUNTERPARTS)
def test_follows_its_counterpart_for_100_steps(run, tmp_path, monkeypatch, name):
    monkeypatch.setattr(
        counterpart_module(name), "get_batch_size", lambda _: 16
    )  # Not all know MNIST.
    point = counterpart_point(name, warmup_factor=0.002)
    space = tmp_path / "space.json"
    space.write_text(json.dumps([point]))
    _, ours = run(f"submissions/{name}.py", "ours", 100, tuning_search_space=space)
    _, theirs = run(COUNTERPARTS[name], "theirs", 100, tuning_search_space=space)
    print(
        f"{name}: largest difference {distance(ours['model_params'], theirs['model_params']):.1e}"
    )
    assert_close(ours["model_params"], theirs["model_params"], atol=1e-5)


@pytest.mark.parametrize("name", builtin_names())
def test_trains_and_logs_when_self_tuning(run, monkeypatch, name):
    monkeypatch.setattr(official.workload_class("mnist"), "step_hint", 2000)
    folder, _ = run(f"submissions/{name}.py", "self", 1500, orbax=True, tuning_ruleset="self")
    assert float(read_csv(folder / "eval_measurements.csv")[-1]["validation/accuracy"]) > 0.85
    logged = [
        int(row["global_step"]) for row in read_csv(folder / "measurements.csv") if row["grad_norm"]
    ]
    assert logged == [*range(101), 500, 1000]


def test_the_layers_reach_the_official_log_and_roles_come_from_the_file(run, tmp_path):
    space = tmp_path / "space.json"
    keys = {"log_period": 4, "diagnostics_period": 6, "roles": {"Dense_0/kernel": "vector"}}
    space.write_text(json.dumps([keys]))
    folder, saved = run("submissions/muon.py", "layers", 13, tuning_search_space=space)
    rows = [row for row in read_csv(folder / "measurements.csv") if row["grad_norm"]]
    assert [int(row["global_step"]) for row in rows] == [0, 4, 6, 8, 12]
    norms = [float(v) for k, v in rows[-1].items() if k.endswith("/grad_norm")]
    assert len(norms) == 4 and np.linalg.norm(norms) == pytest.approx(float(rows[-1]["grad_norm"]))
    # Adam keeps two moments of the kernel, where Muon would keep one.
    assert [np.shape(x) for x in jax.tree.leaves(saved["optimizer_state"])].count((784, 128)) == 2


def test_sprint_echoes_for_a_slow_loader(run, monkeypatch, tmp_path):
    cls = official.workload_class("mnist")
    build = cls._build_input_queue

    def slowed(self, data_rng, split, *args, **kwargs):
        queue = build(self, data_rng, split, *args, **kwargs)
        return loop.SlowLoader(queue, 6, None) if split == "train" else queue

    monkeypatch.setattr(cls, "_build_input_queue", slowed)
    monkeypatch.setattr(cls, "step_hint", 500)
    made_up_clock.install(monkeypatch.setattr)
    space = tmp_path / "space.json"
    space.write_text(json.dumps([{"echo_limit": 4}]))
    folder, saved = run("submissions/sprint.py", "echo", 300, tuning_search_space=space)
    assert 100 < saved["optimizer_state"]["repeats"] <= 240  # At most four steps in five.
    row = next(x for x in read_csv(folder / "measurements.csv")[::-1] if x["echoed_batches"])
    fresh, echoed = (float(row[f"{kind}_batches"]) for kind in ("fresh", "echoed"))
    assert echoed > 0 and fresh + echoed == float(row["global_step"]) + 1
    assert float(read_csv(folder / "eval_measurements.csv")[-1]["validation/accuracy"]) > 0.75


def test_sprint_reaches_the_target_through_a_resume(run):
    folder, _ = run("submissions/sprint.py", "goal", 3000, tuning_ruleset="self")
    # A run that has ended would not go on, so the checkpoint is made that of a preempted one.
    saved = checkpoints.restore_checkpoint(folder, None)
    saved["train_state"].update(training_complete=False, validation_goal_reached=False)
    checkpoints.save_checkpoint(folder, saved, 3000, overwrite=True)
    _, saved = run(
        "submissions/sprint.py", "goal", 7813, tuning_ruleset="self", resume_last_run=True
    )
    last = read_csv(folder / "eval_measurements.csv")[-1]
    print(last["global_step"], last["validation/accuracy"], last["test/accuracy"])
    assert saved["optimizer_state"]["step"] == 7813 and np.asarray(saved["preemption_count"]) == 1
    assert (
        float(last["validation/accuracy"])
        > official.workload_class("mnist")().validation_target_value
    )


def test_a_typed_random_key_is_saved_without_evaluations(run, tmp_path, monkeypatch):
    source = (ROOT / "examples" / "my_optimizer.py").read_text()
    keyed = "optax.GradientTransformation(lambda _: jax.random.key(0), lambda g, k, p: (g, k))"
    source = source.replace("descend(", f"descend({keyed}, ").replace(
        "import optax", "import jax, optax"
    )
    (tmp_path / "keyed.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    space = ROOT / "examples" / "my_optimizer.json"  # Self-tuning ignores --skip_evals.
    folder, saved = run("keyed.py", "keyed", 5, tuning_search_space=space, skip_evals=True)
    assert not (folder / "eval_measurements.csv").exists()
    assert saved["optimizer_state"]["optimizer"]["0"].tolist() == [0, 0]


def check_resume(run, monkeypatch, splits, name, space):
    # The runner restarts the data on a resume; batches by step number make two runs comparable.
    def by_step(workload, queue, state, params, model_state, hyperparameters, step, rng):
        monkeypatch.setattr(type(workload), "eval_period_time_sec", 0 if step == 9 else 1e6)
        return jax.tree.map(lambda x: x[16 * step : 16 * step + 16], splits["train"])

    monkeypatch.setattr(submission(name), "data_selection", by_step)
    folder, whole = run(f"submissions/{name}.py", "run", 20, tuning_search_space=space)
    (folder / "checkpoint_20").unlink()
    assert (folder / "checkpoint_10").exists()
    _, resumed = run(
        f"submissions/{name}.py", "run", 20, tuning_search_space=space, resume_last_run=True
    )
    assert np.asarray(resumed["preemption_count"]) == 1
    for part in ("model_params", "optimizer_state"):
        assert_close(resumed[part], whole[part])
    return resumed


@pytest.mark.parametrize("name", builtin_names())
def test_survives_a_resume(run, monkeypatch, splits, name):
    resumed = check_resume(run, monkeypatch, splits, name, hparams_dir() / f"{name}.json")
    assert resumed["optimizer_state"]["step"] == 20


@pytest.mark.parametrize(
    "keys",
    [
        {"precision": "bfloat16"},
        {"precision": "float16", "loss_scale": {"initial_scale": 8, "growth_interval": 3}},
        {"precision": "fp8_hybrid", "fp8_scaling": "delayed"},
    ],
    ids=lambda keys: keys["precision"],
)
def test_low_precision_survives_a_resume(run, monkeypatch, splits, tmp_path, keys):
    space = tmp_path / "space.json"
    space.write_text(json.dumps([keys]))
    assert check_resume(run, monkeypatch, splits, "nadamw", space)["optimizer_state"]["step"] == 20


@pytest.mark.parametrize("mode", ["optimizer_state", "full"])
@pytest.mark.parametrize("name", ["nadamw", "schedule_free"])
def test_split_state_follows_the_whole_and_resumes(run, monkeypatch, splits, tmp_path, name, mode):
    spaces = {key: tmp_path / f"{key}.json" for key in (mode, "replicated")}
    for key, path in spaces.items():
        path.write_text(json.dumps([{"sharding": key, "warmup_steps": 2, "epsilon": 1e-6}]))
    split = check_resume(run, monkeypatch, splits, name, spaces[mode])
    path = f"submissions/{name}.py"
    _, whole = run(path, "whole", 20, orbax=True, tuning_search_space=spaces["replicated"])
    _, saved = run(path, "orbax", 20, orbax=True, tuning_search_space=spaces[mode])
    print(f"largest difference {distance(split['model_params'], whole['model_params']):.1e}")
    for found in (split, saved):
        assert_close(found["model_params"], whole["model_params"], atol=1e-5)


@pytest.mark.parametrize(
    "path, ruleset",
    [
        ("submissions/sprint.py", "self"),
        ("submissions/nadamw.py", "external"),
        ("examples/my_optimizer.py", "self"),
    ],
)
def test_an_export_trains_as_its_original_without_our_packages(
    run, shim, monkeypatch, tmp_path, path, ruleset
):
    monkeypatch.syspath_prepend(tmp_path)
    flags = [f"--tuning_ruleset={ruleset}", "--output_dir=entries", f"--name={Path(path).stem}"]
    shim("export", ROOT / path, *flags)
    assert import_module("algorithms.submission_checker").run_checks("entries")
    folder = f"entries/{ruleset}_tuning/{Path(path).stem}"
    spaces = hparams_dir() / "nadamw.json", tmp_path / folder / "tuning_search_space.json"
    first, second = ({"tuning_search_space": s} if ruleset == "external" else {} for s in spaces)
    _, original = run(path, "original", 100, tuning_ruleset=ruleset, **first)
    with monkeypatch.context() as hidden:
        for name in [m for m in sys.modules if m.startswith(("submissions", "algoperf_shim"))]:
            hidden.setitem(sys.modules, name, None)
        _, exported = run(f"{folder}/submission.py", "copy", 100, tuning_ruleset=ruleset, **second)
    for name in [m for m in sys.modules if m.startswith("entries")]:
        del sys.modules[name]
    assert_close(exported["model_params"], original["model_params"])


def test_an_optax_optimizer_by_its_name_is_exported_and_learns(run, shim, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    shim("export", "optax.adamw", "--tuning_ruleset=self", "--output_dir=by_name")
    path = "by_name/self_tuning/optax_adamw/submission.py"
    folder, _ = run(path, "optax", 400, tuning_ruleset="self")
    losses = [float(row["loss"]) for row in read_csv(folder / "measurements.csv") if row["loss"]]
    assert np.mean(losses[-10:]) < 0.8 * np.mean(losses[:10])
