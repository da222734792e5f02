"""A run is called diverged only on evidence that its owner would accept."""

from math import inf, nan
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from algoperf_shim import api
from algoperf_shim.results.divergence import diverged_from
from algoperf_shim.results.logs import read_logs
from algoperf_shim.runner.trial.progress import STEP_LIMIT, Progress, outcome_of
from algoperf_shim.workloads import make_workload
from tests.line import Line
from tests.shim.logs import write_curve

WORKLOAD = SimpleNamespace(
    target_metric_name="accuracy", has_reached_validation_target=lambda result: False
)


def outcome(batch_losses, losses, metrics, untrained_loss):
    rows = [SimpleNamespace(is_eval=False, values={"loss": loss}) for loss in batch_losses]
    for loss, metric in zip(losses, metrics, strict=True):
        values = {"validation/loss": loss, "validation/accuracy": metric}
        rows.append(SimpleNamespace(is_eval=True, values=values))
    return outcome_of(Progress(), STEP_LIMIT, None, rows, WORKLOAD, untrained_loss)


@pytest.mark.parametrize(
    ("batch_losses", "untrained", "losses", "ending"),
    [
        pytest.param([1, 150, 1, 300], 101, [101, 100, 99], STEP_LIMIT, id="heavy tails"),
        pytest.param([1, 150, 1, 300], 100, [100, 101, 102], STEP_LIMIT, id="no progress"),
        pytest.param([1, 2e4, 1, 3e4], 2e4, [2e4, 1e4, 1e4], STEP_LIMIT, id="very heavy tails"),
        pytest.param([1, 150, 120, 90], 130, [130, 110, 90], STEP_LIMIT, id="only one easy batch"),
        pytest.param([1, 150, 120, 90], 130, [130, 110, 140], STEP_LIMIT, id="it overfits"),
        pytest.param([1, 3e4, 2e4, 1e4], 3e4, [3e4, 2e4, 1e4], STEP_LIMIT, id="large targets"),
        pytest.param([1], 100, [100, 101, 102], STEP_LIMIT, id="only one logged batch"),
        pytest.param([2, 500, 40, 1], 2, [500, 40, 1], STEP_LIMIT, id="it recovers"),
        pytest.param([2, 500, 700, 600], 2, [500, 700, 600], "diverged", id="it stays high"),
        pytest.param([2, 1e8, 1e7, 1e6], 2, [1e8, 1e7, 1e6], "diverged", id="it explodes"),
        pytest.param([2, nan, nan, nan], 2, [nan, nan, nan], "diverged", id="it is never finite"),
    ],
)
def test_an_easy_first_batch_is_told_from_a_first_step_that_blows_up(
    batch_losses, untrained, losses, ending
):
    assert outcome(batch_losses, losses, [0.1, 0.1, 0.1], lambda: untrained).ending == ending


@pytest.mark.parametrize(("learning_rate", "ending"), [(0.01, STEP_LIMIT), (1e4, "diverged")])
def test_a_run_is_judged_against_its_untrained_model(shim, learning_rate, ending):
    x = np.ones((8, 1), np.float32)
    model = (lambda key: {"gain": jnp.zeros(1)}, lambda params, x: params["gain"][None] * x)
    data = [(x, 0.5 * x), *[(x, 100 * x)] * 9]  # Only the first batch is easy.
    workload = make_workload(model, optax.squared_error, data, validation=data[1], steps=10)
    keys = {"learning_rate": learning_rate, "warmup_steps": 0}
    assert api.run("adamw", workload, hparams=keys).rows[0]["ending"] == ending


def test_a_metric_that_is_nan_at_step_1_is_no_evidence():
    assert diverged_from(losses=[], metrics=[nan]) is None
    assert diverged_from(losses=[], metrics=[nan, 0.5]) is None
    assert diverged_from(losses=[], metrics=[nan, nan]) == 0


class LateMetric(Line):
    """Its metric is undefined in the first half of a trial, while its loss is finite."""

    target_metric_name = "error"

    def has_reached_validation_target(self, eval_result):
        return eval_result["validation/error"] < 0

    def _eval_model_on_split(self, *arguments):
        loss, step = super()._eval_model_on_split(*arguments)["loss"], arguments[-1]
        return {"loss": loss, "error": loss if step > 15 else nan}


def test_a_search_does_not_end_a_trial_for_a_metric_that_is_undefined_at_first(shim):
    found = api.tune("nadamw", LateMetric(), num_tuning_trials=2, jobs=0)
    assert [row["finished"] for row in found.rows] == [True, True]


@pytest.mark.parametrize(
    ("losses", "metrics", "start", "message"),
    [
        ([9, 8, 7], [nan, 0.5, 0.6], None, ""),
        ([nan, 8, 7], [0.1, 0.5, 0.6], None, ""),
        ([9, 8, 7], [nan, nan, nan], None, ""),
        ([9, 800, 7], [0.1, 0.1, 0.6], None, ""),
        ([9, 8, 700], [nan, 0.5, 0.1], 2, "Its last validation loss is 700."),
        ([9, inf, inf], [0.1, nan, nan], 1, "Its last validation loss is inf."),
        ([9, 8, 7], [0.1, nan, nan], 1, "Its last validation accuracy is nan."),
    ],
)
def test_the_runner_and_the_reader_agree_on_divergence(tmp_path, losses, metrics, start, message):
    rows = zip([1, 50, 100], [1, 2, 3], metrics, losses, strict=True)
    header = "global_step,score,validation/accuracy,validation/loss"
    write_curve(tmp_path, "mine", rows, header=header)
    (trial,) = read_logs(tmp_path).trials
    assert trial.divergence_index() == start
    assert outcome([9, 8, 7], losses, metrics, pytest.fail).message == message
