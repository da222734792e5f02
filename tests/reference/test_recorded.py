"""The plugin and the shim against a recording of the official runner and its own submissions.

`tests/upstream/record.py` made the recording, so these tests run without that runner.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from algoperf_shim.runner.plan.loading import load_submission
from algoperf_shim.runner.store import checkpoint

from ..full_rank import FullRank, make_batch
from ..support import ROOT, Run, assert_close, read_csv, training_part
from . import spy

RECORDING = Path(__file__).with_name("recording.json")
SEED, STEPS, SPY_POINT = 7, 50, {"warmup_steps": 0}
FLAGS = [f"--workload={ROOT / 'tests' / 'full_rank.py'}", f"--rng_seed={SEED}"]


@pytest.fixture(scope="module")
def recorded():
    return json.loads(RECORDING.read_text())


@pytest.mark.devices
@pytest.mark.parametrize("name", ["nadamw", "adamw", "momentum", "nesterov"])
@pytest.mark.optimized
def test_follows_the_official_submission_under_the_official_runner(name, recorded, shim):
    expected = recorded[name]
    Path("space.json").write_text(json.dumps([expected["hparams"]]))
    flags = ["--tuning_search_space=space.json", "--eval_period_steps=1", *FLAGS]
    shim("run", f"--submission_path={name}", *flags, f"--max_global_steps={STEPS}")
    trial = Path("experiments", name, "full_rank_jax", "trial_1")

    losses = [float(row["validation/loss"]) for row in read_csv(trial / "eval_measurements.csv")]
    assert len(losses) == STEPS and losses[-1] < 0.95 * losses[0]
    assert losses == pytest.approx(expected["losses"], rel=2e-6)
    leaves = checkpoint.load(trial / f"checkpoint_{STEPS}.zip").leaves
    weights = [np.ravel(leaf) for path, leaf in leaves.items() if path[0] == "params"]
    np.testing.assert_allclose(np.concatenate(weights), expected["weights"], atol=2e-6)


def test_the_shim_makes_the_official_calls_with_the_official_keys(recorded, shim):
    Path("space.json").write_text(json.dumps([SPY_POINT]))
    flags = [f"--submission_path={spy.__file__}", "--tuning_search_space=space.json", *FLAGS]
    shim("run", *flags, "--max_global_steps=3")
    assert recorded["calls"]["first"] == load_submission(spy.__file__).module.CALLS


@pytest.mark.skipif(jax.device_count() > 1, reason="the recording is of one device")
def test_a_resume_in_the_recorded_form_goes_on_as_an_unbroken_run(recorded):
    arrived = next(c for c in recorded["calls"]["resumed"] if c["function"] == "update_params")
    run = Run("schedule_free", SPY_POINT, FullRank(), make_batch)
    run = run.train(arrived["global_step"]).prepare_for_eval().resumed()
    ours = {
        "optimizer_state": (run.state,),
        "current_param_container": run.params,
        "model_state": run.model_state,
    }
    assert {k: spy.described(k, v) for k, v in ours.items()} == {k: arrived[k] for k in ours}
    assert "[1, 16, 16]" in arrived["current_param_container"]

    unbroken = Run("schedule_free", SPY_POINT, run.workload, make_batch).train(3)
    assert_close(training_part(run.train(2).snapshot()), training_part(unbroken.snapshot()))
