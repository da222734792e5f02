"""What sprint does when a run repeats its data, and batch norm over parts of a batch."""

import jax
import numpy as np
import pytest

from submissions import sprint
from submissions.core import Settings
from submissions.core.gradients import Objective
from submissions.core.resolving import first_settings

from ..support import TOY, Run, assert_close
from ..toy import Toy, make_batch


def toy(metric, examples):
    """Its horizon of 100 steps reads 3,200 examples."""
    return type("Judged", (Toy,), {"target_metric_name": metric, "num_train_examples": examples})()


@pytest.mark.parametrize(
    ("metric", "examples", "keys", "expected"),
    [
        ("accuracy", 100, {}, (32, 0.2, 128)),
        ("accuracy", 800, {}, (4, 0.1, 0)),
        ("accuracy", 6400, {}, (0.5, 0, 0)),
        ("accuracy", 0, {}, (1, 0, 0)),
        ("accuracy", 6400, {"epochs": 16}, (16, 0.2, 128)),
        ("accuracy", 100, {"label_smoothing": 0, "norm_batch_size": 0}, (32, 0, 0)),
        ("loss", 100, {}, (32, 0, 0)),
        ("ppl", 100, {}, (32, 0, 0)),
        ("loss", 100, {"label_smoothing": 0.1}, (32, 0.1, 0)),
    ],
)
def test_the_regularisers_follow_the_epochs_and_the_metric(metric, examples, keys, expected):
    workload = toy(metric, examples)
    start = jax.eval_shape(workload.init_model_fn, jax.random.PRNGKey(0))
    found = first_settings(sprint.SUBMISSION, workload, keys, *start, make_batch(0))
    assert (found.epochs, found.label_smoothing, found.norm_batch_size) == expected


def test_the_first_batch_decides_for_the_whole_trial(caplog):
    workload = toy("accuracy", 800)
    ruled = Run("sprint", {}, workload).train(2)
    given = Run("sprint", {"epochs": 4, "label_smoothing": 0.1}, workload).train(4)
    workload.num_train_examples = 10**6
    assert_close(ruled.resumed().train(2).params, given.params)
    assert "keeps the settings" not in caplog.text


def forward(most, batch):
    params, state = TOY.init_model_fn(jax.random.PRNGKey(0))
    objective = Objective(TOY, Settings(norm_batch_size=most))
    return jax.jit(objective.forward)(params, batch, state, jax.random.PRNGKey(0))


@pytest.mark.parametrize(("size", "most", "count"), [(32, 8, 4), (30, 8, 5), (31, 8, 1), (8, 8, 1)])
def test_batch_norm_in_parts_is_the_model_called_on_each_part(size, most, count):
    batch = make_batch(0, size)
    parts = [{k: np.split(x, count)[n] for k, x in batch.items()} for n in range(count)]
    logits, states = zip(*(forward(0, part) for part in parts), strict=True)
    expected = np.concatenate(logits), jax.tree.map(lambda *xs: np.mean(xs, 0), *states)
    assert_close(forward(most, batch), expected, atol=1e-5)


@pytest.mark.devices
def test_a_run_in_parts_learns_and_differs_from_a_whole_one():
    parted, whole = (Run("nadamw", {"norm_batch_size": n, "learning_rate": 0.02}) for n in (8, 0))
    start = whole.loss()
    assert whole.train(20).loss() != parted.train(20).loss() < 0.7 * start
