"""Batch norm over parts of a batch."""

import jax
import numpy as np
import pytest

from submissions.core import Settings
from submissions.core.workload import objective_of

from ..support import TOY, Run, assert_close
from ..toy import make_batch


def forward(most, batch):
    params, state = TOY.init_model_fn(jax.random.PRNGKey(0))
    objective = objective_of(TOY, Settings(norm_batch_size=most))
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
