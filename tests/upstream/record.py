"""Records, under the official runner, what `tests/reference` compares with.

Run `python -m tests.upstream.record` in that runner's environment, with one device.
"""

import json
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

import flax
import jax
from flax.training import checkpoints
from jax.flatten_util import ravel_pytree

from algoperf_shim.runner.plan.loading import hparams_dir

from ..full_rank import FullRank
from ..reference import spy
from ..reference.test_recorded import RECORDING, SEED, SPY_POINT, STEPS
from ..support import read_csv
from . import official

COUNTERPARTS = {
    "nadamw": "algorithms/baselines/external_tuning/jax_nadamw_full_budget.py",
    "adamw": "algorithms/archived_paper_baselines/adamw/jax/submission.py",
    # The archived momentum baseline fails at its first step. This one has a shorter horizon.
    "momentum": "algorithms/target_setting_algorithms/jax_momentum.py",
    "nesterov": "algorithms/archived_paper_baselines/nesterov/jax/submission.py",
}


def counterpart_module(name):
    return import_module(COUNTERPARTS[name].removesuffix(".py").replace("/", "."))


def counterpart_point(name, warmup_factor):
    """Returns our first point, with the keys that the official counterpart needs as well."""
    point = json.loads((hparams_dir() / f"{name}.json").read_text())[0]
    point.update(warmup_factor=warmup_factor, label_smoothing=0.1, grad_clip=1.0)
    if name == "momentum":
        del point["warmup_factor"]
        point.update(warmup_steps=15, step_hint_factor=0.75, beta1=1 - point["one_minus_beta1"])
    return point


def train(path, point, steps, folder, **attributes):
    """Runs, or resumes, one trial of the tiny workload on the official base class."""
    own = {name: value for name, value in vars(FullRank).items() if not name.startswith("__")}
    del own["_abc_impl"]
    workload = type("FullRank", (official.runner.spec.Workload,), own | attributes)()
    (space := folder / "space.json").write_text(json.dumps([point]))
    official.runner.score_submission_on_workload(
        workload,
        "full_rank",
        path,
        "",
        "external",
        profiler=official.runner.PassThroughProfiler(),
        max_global_steps=steps,
        tuning_search_space=str(space),
        num_tuning_trials=1,
        log_dir=str(folder),
        rng_seed=SEED,
    )
    return folder / "trial_1"


def trajectory(name, folder):
    point = counterpart_point(name, warmup_factor=0.1)
    with mock.patch.object(counterpart_module(name), "get_batch_size", lambda _: 64, create=True):
        trial = train(COUNTERPARTS[name], point, STEPS, folder, eval_period_time_sec=0)
    rows = read_csv(trial / "eval_measurements.csv")
    weights = checkpoints.restore_checkpoint(trial, None, STEPS)["model_params"]
    return {
        "hparams": point,
        "losses": [float(row["validation/loss"]) for row in rows],
        "weights": ravel_pytree(weights)[0].tolist(),
    }


def calls(folder):
    """Returns the calls of a run of three steps, and those of its resume after the first."""
    found = []
    for _ in range(2):
        (train("tests/reference/spy.py", SPY_POINT, 3, folder) / "checkpoint_3").unlink()
        found.append(list(spy.CALLS))
        spy.CALLS.clear()
    return {"first": found[0], "resumed": found[1]}


if __name__ == "__main__":
    assert jax.device_count() == 1
    flax.config.update("flax_use_orbax_checkpointing", False)  # Or else the runner can't resume.
    with tempfile.TemporaryDirectory() as scratch:
        for name in (*COUNTERPARTS, "calls"):
            Path(scratch, name).mkdir()
        recording = {name: trajectory(name, Path(scratch, name)) for name in COUNTERPARTS}
        recording["calls"] = calls(Path(scratch, "calls"))
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in recording.items())
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")
