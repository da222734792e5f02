"""NorMuon and Hyperball follow their papers, and keep what they promise on any input."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from submissions import optim
from submissions.core import HyperparameterError

from ..support import Run, assert_close, distance
from . import bowl

MATRICES = ("square", "tall", "wide")
seeds, exponents = st.integers(0, 999), st.floats(-6, 6)


def matrix(seed, exponent=0.0):
    return (np.random.default_rng(seed).normal(size=(6, 9)) * 10**exponent).astype(np.float32)


def the_papers_weights(*, normalize_neurons, hyperball, weight_decay):
    """Takes Muon's steps in float64, with the Newton-Schulz polynomial on the singular values."""
    weights = {name: bowl.start()[name].astype(float) for name in MATRICES}
    radii = {name: np.linalg.norm(w) for name, w in weights.items()}
    m, v = dict.fromkeys(MATRICES, 0), dict.fromkeys(MATRICES, 0)
    for step in range(bowl.STEPS):
        for name, g in bowl.gradient(step, weights).items():
            m[name] = 0.95 * m[name] + 0.05 * g
            left, s, right = np.linalg.svd(0.95 * m[name] + 0.05 * g, full_matrices=False)
            s /= np.linalg.norm(s)
            for _ in range(5):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            u = 0.2 * np.sqrt(max(g.shape)) * (left * s) @ right
            if normalize_neurons:
                v[name] = 0.95 * v[name] + 0.05 * np.mean(u * u, axis=0)
                normalized = u / np.sqrt(v[name])
                u = normalized * np.linalg.norm(u) / np.linalg.norm(normalized)
            if hyperball:
                moved = weights[name] - bowl.RATE * radii[name] * u / np.linalg.norm(u)
                weights[name] = moved * radii[name] / np.linalg.norm(moved)
            else:
                weights[name] -= bowl.RATE * (u + weight_decay * weights[name])
    return weights


@pytest.mark.parametrize(
    ("name", "hyperball"), [("normuon", False), ("muon", True), ("normuon", True)]
)
def test_they_follow_the_papers_algorithms(name, hyperball):
    actual = bowl.ours(name, hyperball=hyperball, weight_decay=0.1, newton_schulz_dtype="float32")
    expected = the_papers_weights(
        normalize_neurons=name == "normuon", hyperball=hyperball, weight_decay=0.1
    )
    actual = {name: actual[name] for name in MATRICES}
    print(f"largest difference {distance(actual, expected):.1e}")
    assert_close(actual, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("name", ["muon", "normuon", "soap", "kl_soap", "shampoo"])
def test_hyperball_keeps_the_matrices_norms_and_leaves_the_rest_alone(name):
    keys = {"weight_decay": 0.5, "weight_decay_mask": "all"}
    start, off, on = bowl.start(), bowl.ours(name, **keys), bowl.ours(name, **keys, hyperball=True)
    for key in MATRICES:
        assert np.linalg.norm(on[key]) == pytest.approx(np.linalg.norm(start[key]), rel=1e-6)
        assert np.linalg.norm(off[key]) < 0.9 * np.linalg.norm(start[key])
        assert distance(on[key], start[key]) > 0.02
    assert_close(on["bias"], off["bias"], atol=1e-6)


@pytest.mark.devices
@pytest.mark.parametrize("mask", ["matrices", "by_role"])
def test_a_run_with_hyperball_resumes_exactly(mask):
    keys = {"hyperball": True, "weight_decay_mask": mask, "warmup_steps": 0}
    expected = Run("muon", keys).train(6).params
    assert_close(Run("muon", keys).train(3).resumed().train(3).params, expected)


def test_shampoo_refuses_hyperball_with_its_outer_momentum():
    with pytest.raises(HyperparameterError, match="Set one of them to false"):
        Run("shampoo", {"hyperball": True, "use_momentum": True})


@jax.jit
def hyperball_step(direction, weights, learning_rate):
    hyperball = optim.scale_by_hyperball(learning_rate)
    return hyperball.update(direction, hyperball.init(weights), weights)[0]


@given(seeds, exponents, exponents, st.floats(0, 0.5))
def test_a_hyperball_step_stays_on_the_sphere_whatever_the_directions_size(
    seed, weights_exponent, direction_exponent, learning_rate
):
    weights = matrix(seed, weights_exponent)
    radius = np.linalg.norm(weights)
    step = hyperball_step(matrix(seed + 1, direction_exponent), weights, learning_rate)
    assert np.linalg.norm(weights + step) == pytest.approx(radius, rel=1e-5)
    assert_close(step, hyperball_step(matrix(seed + 1), weights, learning_rate), atol=1e-6 * radius)


def test_hyperball_rests_without_a_direction_and_moves_a_matrix_of_zeros():
    zeros = np.zeros_like(matrix(0))
    assert_close(hyperball_step(zeros, matrix(0), 0.1), zeros, atol=1e-6)
    assert_close(hyperball_step(matrix(0), zeros, 0.1), -0.1 * matrix(0), atol=1e-7)


@given(seeds, st.floats(-3, 3), st.integers(0, 9))
def test_normuon_evens_out_the_neurons_and_keeps_the_norm(seed, exponent, dead):
    update = matrix(seed, exponent) * np.geomspace(1, 0.01, 9, dtype=np.float32)
    update[:, :dead] = 0
    normalize = optim.scale_by_neuron_rms()
    found, _ = normalize.update(update, normalize.init(update))
    expected = np.linalg.norm(update) / np.sqrt(max(9 - dead, 1)) * (np.arange(9) >= dead)
    assert_close(np.linalg.norm(found, axis=0), expected, rtol=1e-3)
