"""Sharded matrix work gives what one device gives, where rounding does not pick the result."""

import jax
import numpy as np
import pytest

from submissions.core.features.matrix_work import MatrixWork
from submissions.core.layout import layout_of
from submissions.optim import decompositions, factors

from ..full_rank import FullRank, make_batch
from ..support import Run, assert_close, distance

pytestmark = [
    pytest.mark.devices,
    pytest.mark.skipif(jax.device_count() == 1, reason="it needs JAX_NUM_CPU_DEVICES"),
]

DECOMPOSITIONS = {
    "roots": lambda stacks, old, spread: decompositions.inverse_roots(
        stacks, 0.25, 1e-8, old, spread
    ),
    "eigenvectors": decompositions.eigenvectors,
    "refined": decompositions.refined_eigenvectors,
    "updated": factors.updated_eigenbases,
}


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_pooled_decompositions_equal_the_unpooled(name):
    # Three stacks of one size that don't divide, one of another size, and one that divides.
    rng, shapes = np.random.default_rng(0), [(1, 6), (3, 6), (3, 4), (8, 6), (1, 6)]
    halves = [rng.normal(size=(count, side, 3 * side)).astype("f") for count, side in shapes]
    stacks = [half @ half.mT for half in halves]
    stacks[1][2] = np.nan  # This block keeps its own previous result, and no other's.
    old = [np.linalg.qr(half)[0] for half in halves]
    spread = MatrixWork(layout_of("optimizer_state", [np.zeros(1)]), "branch")
    pooled = jax.jit(lambda *a: DECOMPOSITIONS[name](*a, spread))(stacks, old)
    alone = jax.jit(lambda *a: DECOMPOSITIONS[name](*a, factors.UNSHARDED))(stacks, old)
    assert_close(pooled, alone, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("sprint", {"max_preconditioner_dim": 8}),  # Eight blocks, each on one device.
        ("soap", {"precondition_frequency": 5}),  # One block, which the devices share.
        ("kl_soap", {"max_preconditioner_dim": 8}),
    ],
)
def test_sharded_state_follows_replicated_state_closely(name, keys):
    shared, whole = (
        Run(name, {**keys, **mode}, FullRank(), make_batch)
        for mode in ({}, {"sharding": "replicated"})
    )
    start = whole.snapshot()[1]
    assert_close(shared.train(30).params, whole.train(30).params, atol=1e-5)
    assert distance(whole.params, start) > 0.01
    assert not jax.tree.leaves(shared.state["optimizer"])[1].is_fully_replicated
