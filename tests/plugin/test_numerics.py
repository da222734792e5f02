"""The matrix kernels, on inputs that break naive ones."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

from submissions import optim
from submissions.optim import blocks, decompositions, factors

from ..support import assert_close

seeds, exponents = st.integers(0, 999), st.floats(-17, 17)
TRANSFORMS = {
    "muon": optim.scale_by_muon(),
    "shampoo": optim.scale_by_shampoo(root_interval=1),
    "soap": optim.scale_by_soap(basis_interval=1),
    "kl_soap": optim.scale_by_kl_soap(),
    "normuon": optax.chain(optim.scale_by_muon(), optim.scale_by_neuron_rms()),
    "tiled_soap": optim.scale_by_tiled_soap(tile_size=4),
    "sprints": optim.scale_by_tiled_soap(tile_size=4, whitened_factors=True, flat_power=0.2),
}
UPDATE_EIGENBASES = jax.jit(factors.updated_eigenbases)
UPDATES = {name: jax.jit(transform.update) for name, transform in TRANSFORMS.items()}


def matrix(seed, rows=6, columns=9, rank=None):
    rng = np.random.default_rng(seed)
    rank = min(rows, columns) if rank is None else rank
    return (rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns))).astype(np.float32)


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.integers(1, 7), st.integers(1, 7)), min_size=1, max_size=3),
    st.sampled_from([None, 2, 3]),
)
def test_blocks_hold_each_entry_once_and_go_back(shapes, size):
    matrices = [matrix(i, *shape) for i, shape in enumerate(shapes)]
    stacks = jax.jit(lambda m: blocks.stack(m, size))(matrices)
    assert sum(s.size for s in stacks.values()) == sum(m.size for m in matrices)
    assert all(max(s.shape[1:]) <= (size or 7) for s in stacks.values())
    assert_close(jax.jit(lambda s: blocks.unstack(s, matrices, size))(stacks), matrices)


@given(seeds, st.floats(-30, 30), st.booleans())
def test_orthogonalize_applies_the_quintic_to_the_singular_values(seed, exponent, tall):
    x = matrix(seed).T if tall else matrix(seed)
    u, s, vt = np.linalg.svd(x.astype(float), full_matrices=False)
    s /= np.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    assert_close(jax.jit(optim.orthogonalize)(x * np.float32(10**exponent)), u * s @ vt, atol=2e-4)


@given(seeds, exponents, st.sampled_from([0.25, 0.5]))
def test_roots_match_scipy_at_any_scale(seed, exponent, power):
    g = matrix(seed).astype(float)
    factor = g @ g.T + np.eye(6)
    expected = scipy.linalg.fractional_matrix_power(factor, -power)
    root = jax.jit(decompositions.inverse_roots)(
        (factor * 100**exponent).astype("f")[None], power, 0.0, np.zeros((1, 6, 6), "f")
    )
    assert_close(root[0], expected / np.linalg.norm(expected, 2), atol=2e-4)


@pytest.mark.parametrize("bad", [0.0, np.nan, np.inf])
def test_a_failed_block_keeps_its_last_result_and_spares_the_others(bad):
    good = matrix(0) @ matrix(0).T
    stack = jnp.stack([good, np.full_like(good, bad)])
    previous = jnp.stack([np.eye(6, dtype="f")[::-1]] * 2)
    refined, order = decompositions.refined_eigenvectors(stack, previous)
    for result in (
        decompositions.inverse_roots(stack, 0.25, 1e-8, previous),
        decompositions.eigenvectors(stack, previous),
        refined,
        factors.updated_eigenbases(stack, previous),
    ):
        assert_close(result[1], previous[1])
        assert np.isfinite(result[0]).all() and abs(result[0] - previous[0]).max() > 0.1
    assert order[1].tolist() == list(range(6))


@pytest.mark.parametrize("name", TRANSFORMS)
@given(
    steps=st.lists(st.tuples(seeds, st.integers(0, 6), st.floats(-30, 16)), min_size=1, max_size=6)
)
def test_zero_rank_deficient_and_badly_scaled_gradients_leave_it_working(name, steps):
    state = TRANSFORMS[name].init([matrix(0)])
    for seed, rank, exponent in steps:
        update, state = UPDATES[name]([matrix(seed, rank=rank) * np.float32(10**exponent)], state)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((update, state)))
    for basis in jax.tree.leaves(getattr(state, "bases", ())):
        assert_close(basis[0].T @ basis[0], np.eye(len(basis[0])), atol=1e-5)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_depth_adds_no_matmuls_or_decompositions(name):
    def heavy_operations(depth):
        params = [matrix(0), matrix(0).T] * depth
        text = str(jax.make_jaxpr(TRANSFORMS[name].update)(params, TRANSFORMS[name].init(params)))
        return [text.count(word) for word in ("dot_general", "eigh[", "qr[", "cholesky")]

    assert heavy_operations(1) == heavy_operations(6)


def test_they_are_plain_optax_transformations():
    params = {"conv": jnp.ones((3, 3, 2, 4)), "bias": jnp.ones(4)}
    with pytest.raises(ValueError, match="on_matrices"):
        optim.scale_by_soap().init(params)
    split = optim.on_matrices(
        optim.scale_by_muon(), optax.scale(2), {"conv": (18, 4), "bias": None}
    )
    updates, _ = split.update(
        {**params, "conv": matrix(0, 18, 4).reshape(3, 3, 2, 4)}, split.init(params)
    )
    singular_values = np.linalg.svd(updates["conv"].reshape(18, 4))[1] / (0.2 * 18**0.5)
    assert (abs(singular_values - 0.95) < 0.3).all() and (updates["bias"] == 2).all()


def to_tf32(x):
    """Keeps ten bits of each mantissa, as a GPU does with a matmul's operands."""
    return (np.asarray(x, np.float32).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


@given(seeds, exponents)
def test_an_eigenbasis_update_is_the_qr_step_at_any_scale(seed, exponent):
    g = matrix(seed, 24, 96).astype(float) * np.geomspace(1, 0.1, 24)[:, None]
    factor = g @ g.T + np.eye(24) * np.mean(g * g)
    basis = scipy.linalg.qr(matrix(seed + 1, 24, 24).astype(float))[0]
    expected = scipy.linalg.qr((factor + 1e-6 * np.trace(factor) * np.eye(24)) @ basis)[0]
    found = UPDATE_EIGENBASES(
        (basis.T @ factor @ basis * 10**exponent).astype("f")[None], basis.astype("f")[None]
    )[0]
    assert_close(np.array(found) * np.sign(np.sum(found * expected, axis=0)), expected, atol=1e-4)


@settings(max_examples=20)
@given(seeds, st.integers(1, 256), st.floats(0, 8), st.floats(-15, 15), st.booleans())
def test_wide_eigenbases_are_updated_and_stay_orthonormal_on_tf32_inputs(
    seed, rank, decades, exponent, padded
):
    rows = np.logspace(exponent, exponent - decades, 256) * (np.arange(256) < 256 - 100 * padded)
    g = to_tf32(matrix(seed, 256, 256, rank) * rows[:, None])
    basis = np.eye(256, dtype="f")[::-1][None]
    for _ in range(3):
        old = to_tf32(basis)
        rotated = to_tf32(old.swapaxes(1, 2) @ g)
        basis = np.array(UPDATE_EIGENBASES(rotated @ rotated.swapaxes(1, 2), old))
        assert (basis != old).any()
        assert_close(basis[0].T @ basis[0], np.eye(256), atol=1e-5)


def test_a_gpu_updates_the_eigenbases_in_full_float32():
    stack = np.ones((2, 4, 4), np.float32)
    text = UPDATE_EIGENBASES.trace(stack, stack).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
