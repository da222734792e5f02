"""A run is called diverged only on evidence that its owner would accept."""

from math import inf, nan
from types import SimpleNamespace

import pytest

from algoperf_shim.results.logs import read_logs
from algoperf_shim.runner.trial.progress import STEP_LIMIT, Progress, outcome_of
from tests.shim.logs import write_curve

WORKLOAD = SimpleNamespace(
    target_metric_name="accuracy", has_reached_validation_target=lambda result: False
)


def outcome(batch_losses, losses, metrics):
    rows = [SimpleNamespace(is_eval=False, values={"loss": loss}) for loss in batch_losses]
    for loss, metric in zip(losses, metrics, strict=True):
        values = {"validation/loss": loss, "validation/accuracy": metric}
        rows.append(SimpleNamespace(is_eval=True, values=values))
    return outcome_of(Progress(), STEP_LIMIT, None, rows, WORKLOAD)


@pytest.mark.parametrize(
    ("batch_losses", "losses", "ending"),
    [
        pytest.param([1, 150, 1, 300], [101, 100, 99], STEP_LIMIT, id="heavy tails"),
        pytest.param([1, 150, 1, 300], [100, 101, 102], STEP_LIMIT, id="heavy tails, no progress"),
        pytest.param([1, 2e4, 1, 3e4], [2e4, 1e4, 1e4], STEP_LIMIT, id="very heavy tails"),
        pytest.param([1, 150, 120, 90], [130, 110, 90], STEP_LIMIT, id="only one easy batch"),
        pytest.param([1], [100, 101, 102], STEP_LIMIT, id="only one logged batch"),
        pytest.param([2, 500, 40, 1], [500, 40, 1], STEP_LIMIT, id="it recovers"),
        pytest.param([2, 500, 700, 600], [500, 700, 600], "diverged", id="it stays high"),
        pytest.param([2, 1e8, 1e7, 1e6], [1e8, 1e7, 1e6], "diverged", id="it explodes and shrinks"),
        pytest.param([2, nan, nan, nan], [nan, nan, nan], "diverged", id="it is never finite"),
    ],
)
def test_an_easy_first_batch_is_told_from_a_first_step_that_blows_up(batch_losses, losses, ending):
    assert outcome(batch_losses, losses, metrics=[0.1, 0.1, 0.1]).ending == ending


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
    assert trial.blow_up() == start
    assert outcome([9, 8, 7], losses, metrics).message == message
