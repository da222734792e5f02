"""Averaging, evaluation weights, accumulation and the clock."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

from algoperf_shim.runner.plan.job import make_job
from algoperf_shim.runner.plan.loading import hparams_dir, load_submission
from algoperf_shim.runner.plan.options import Options
from algoperf_shim.runner.plan.search_space import load_configurations
from algoperf_shim.runner.trial.loop import TrialLoop
from submissions.core import HyperparameterError

from ..support import ROOT, TOY, TOY_FILE, Run, assert_close, distance, training_part
from ..toy import Toy, make_batch

pytestmark = pytest.mark.devices

FAST = {"learning_rate": 0.05, "warmup_steps": 0}
EMA = {**FAST, "weight_average": "ema", "average_decay": 0.8}
WINDOW = {**FAST, "weight_average": "window", "average_span_factor": 0.09, "average_snapshots": 3}


def combined(history, weights):
    return jax.tree.map(lambda *xs: sum(w * x for w, x in zip(weights, xs, strict=True)), *history)


@pytest.mark.parametrize(
    ("keys", "steps", "weights"),
    [
        (EMA, 3, [1 / 3] * 3),
        (EMA, 7, [0.2 * 0.8**2] * 5 + [0.2 * 0.8, 0.2]),
        (
            {**FAST, "weight_average": "growing", "average_span_factor": 0.5},
            4,
            [0.1, 0.2, 0.3, 0.4],
        ),
        (WINDOW, 4, [0, 0, 1 / 2, 1 / 2]),
        (WINDOW, 11, [0] * 5 + [1 / 3, 0, 0, 1 / 3, 0, 1 / 3]),
    ],
)
def test_evaluation_gets_the_average_of_the_plain_runs_weights(keys, steps, weights):
    plain = Run("nadamw", FAST)
    history = [plain.step().snapshot()[1] for _ in range(steps)]
    averaged = Run("nadamw", keys).train(steps).prepare_for_eval()
    assert_close(averaged.params, combined(history, weights), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "keys"), [("nadamw", EMA), ("nadamw", WINDOW), ("schedule_free", EMA)]
)
def test_evaluating_after_every_step_and_resuming_change_nothing(name, keys):
    run = Run(name, keys)
    for step in range(8):
        run.step().prepare_for_eval()
        run = run.resumed() if step == 4 else run
    expected = Run(name, keys).train(9).snapshot()
    assert_close(training_part(run.step().snapshot()), training_part(expected))


@pytest.mark.parametrize(("name", "keys"), [("nadamw", EMA), ("schedule_free", FAST)])
def test_batch_norm_statistics_belong_to_the_evaluated_weights(name, keys):
    def batches(step):
        batch = make_batch(step)
        return {**batch, "inputs": batch["inputs"] + (np.nan if step == 4 else 1)}

    run = Run(name, keys, batches=batches).train(13)
    in_training = run.snapshot()[2]["batch_stats"]["BatchNorm_0"]
    _, params, model_state = run.prepare_for_eval().snapshot()
    outputs = np.stack([batches(s)["inputs"] @ params["Dense_0"]["kernel"] for s in (0, 8, 12)])
    expected = {"mean": outputs.mean((0, 1)), "var": outputs.var(1).mean(0)}
    assert_close(model_state["batch_stats"]["BatchNorm_0"], expected, atol=2e-5)
    assert distance(in_training, expected) > 0.1


@pytest.mark.parametrize("name", ["momentum", "sam"])
@pytest.mark.slow
@pytest.mark.once
def test_accumulation_equals_the_large_batch_under_uneven_masks(name):
    def batches(step):
        batch = make_batch(step)
        batch["weights"][::4] = 0  # One part has no valid example at all.
        batch["weights"][:20:2] = 0
        return batch

    keys, workload = {"warmup_steps": 0, "grad_clip": 0.5}, Toy(batch_norm=False)
    whole, parts = (
        Run(name, {**keys, "grad_accumulation_steps": k}, workload, batches)
        .train(10)
        .prepare_for_eval()
        for k in (1, 4)
    )
    assert_close(parts.params, whole.params, atol=1e-6)
    assert parts.log.rows[9] == pytest.approx(whole.log.rows[9], rel=1e-5)


def test_accumulation_with_batch_norm_and_fp8_state():
    run = Run(
        "nadamw", {"grad_accumulation_steps": 2, "precision": "fp8", "fp8_scaling": "delayed"}
    ).step()
    assert run.state["fp8"]["ranges"][0, 0] == np.abs(make_batch(0)["inputs"]).max()


def test_batches_that_cannot_be_split(caplog):
    with pytest.raises(HyperparameterError, match="must divide the batch size"):
        Run("nadamw", {"grad_accumulation_steps": 5}).step()
    packed = {**make_batch(0), "nodes": np.zeros(80)}
    run = Run("nadamw", {**FAST, "grad_accumulation_steps": 2}).step(packed)
    assert_close(run.params, Run("nadamw", FAST).step().params, atol=1e-6)
    assert "saves no memory" in caplog.text


def rates(keys, seconds_a_step, budget):
    run, elapsed = Run("nadamw", keys), 0
    while elapsed < budget and run.global_step <= 100:
        run.step(train_state={"accumulated_submission_time": elapsed})
        elapsed += seconds_a_step
    return np.array([row["learning_rate"] for row in run.prepare_for_eval().log.rows.values()])


@pytest.mark.parametrize(("keys", "budget"), [({"finish_by_clock": True}, 1000), (None, 1500)])
def test_a_slow_run_finishes_its_decay_in_time_for_an_evaluation(monkeypatch, keys, budget):
    monkeypatch.setattr(TOY, "eval_period_time_sec", 50)
    hurried, blind = (rates(k, budget / 40, budget) for k in (keys, {}))
    assert blind[-1] > 0.6 * blind.max()
    assert hurried[-1] == 0 < hurried[-4] and hurried.max() == blind.max()
    assert (np.diff(hurried[2:]) <= 0).all()


def test_a_run_that_is_on_time_is_not_changed_by_the_clock():
    assert_close(rates({"finish_by_clock": True}, 8.9, 1000), rates({}, 8.9, 1000), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.once
def test_values_laid_over_self_tuning_keep_its_longer_deadline(shim):
    def rate_at_the_external_deadline(ruleset):
        job = make_job(
            Options(workload=str(TOY_FILE), tuning_ruleset=ruleset), load_submission("nadamw")
        )
        job = dataclasses.replace(job, seed=0)
        calls = TrialLoop(job, {"finish_by_clock": True, "warmup_steps": 0}, Path(), 0)._calls
        calls.update_params(
            make_batch(0), 0, np.zeros(2, np.uint32), {"accumulated_submission_time": 900}
        )
        return calls.optimizer_state[1]._monitor._latest.read()["learning_rate"]

    # The deadlines are 900 s and 1,350 s. The clock's position moves in their last two thirds.
    assert rate_at_the_external_deadline("external") == pytest.approx(0, abs=1e-9)
    assert rate_at_the_external_deadline("self") == pytest.approx(1.7486e-3 / 2, rel=1e-3)


@pytest.mark.parametrize(
    "path",
    [*sorted(hparams_dir().glob("*.json")), ROOT / "examples" / "my_optimizer.json"],
    ids=lambda path: path.stem,
)
def test_every_shipped_configuration_finishes_by_the_clock(path):
    assert [point["finish_by_clock"] for point in load_configurations(path, 5, 0)] == [True] * 5


@pytest.mark.parametrize("keys", [FAST, EMA, {**EMA, "sharding": "full"}])
def test_no_work_is_left_queued_for_the_evaluation(keys, monkeypatch):
    waited, wait = [], jax.block_until_ready
    monkeypatch.setattr(jax, "block_until_ready", lambda x: waited.append(x) or wait(x))
    run = Run("nadamw", keys).train(5).prepare_for_eval()
    returned = jax.tree.leaves((run.state, run.params, run.model_state))
    assert {id(leaf) for leaf in returned} <= {id(leaf) for leaf in jax.tree.leaves(waited[-1])}
    assert all(leaf.is_ready() for leaf in returned if isinstance(leaf, jax.Array))


def test_statistics_come_from_eight_batches_of_the_largest_official_size():
    run = Run("nadamw", EMA)
    speech = {"inputs": (np.broadcast_to(np.float32(0), (256, 320_000)),) * 2}
    assert sum(leaf.nbytes for leaf in speech["inputs"]) > 650e6
    for step in range(100):
        run.rest._evaluation.remember(run.model_state, speech, None, step)
    assert len(run.rest._evaluation._batches) == 8


def test_between_evaluations_the_held_weights_take_no_memory():
    run = Run("nadamw", EMA).train(2).prepare_for_eval().train(1)
    held, live = jax.tree.leaves(run.state["swap"]["held"]["params"]), jax.tree.leaves(run.params)
    assert [id(leaf) for leaf in held] == [id(leaf) for leaf in live]
