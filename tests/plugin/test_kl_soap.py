"""KL-SOAP follows its paper and its authors' code.

That code is not a package, so the test compares with a recording of it. To record it again, give
this module the file `optim/kl_opt.py` of github.com/yorkerlin/KL-Methods:

    TORCHDYNAMO_DISABLE=1 python -m tests.plugin.test_kl_soap KL-Methods/optim/kl_opt.py
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from algoperf_shim.importing import import_file
from submissions import optim

from ..support import assert_close

RECORDING = Path(__file__).with_name("kl_soap_recording.json")
B1, B2, FACTOR_DECAY, INTERVAL, STEPS = 0.9, 0.95, 0.8, 10, 50
# If the sides differed by more than one, the first gradient would not determine both eigenbases.
ROWS, COLUMNS = 6, 7
# The lower bound on the eigenvalues holds none of them at the first scale, and some at the second.
SCALES = (1.0, 0.02)


def gradients(seed, scale=1.0):
    """Returns gradients whose rows and columns differ in size, so that whitening matters."""
    noise = np.random.default_rng(seed).normal(size=(STEPS, ROWS, COLUMNS))
    sizes = np.outer(np.geomspace(1, 0.3, ROWS), np.geomspace(0.3, 1, COLUMNS))
    return (scale * sizes * noise).astype(np.float32)


@jax.jit
def our_updates(grads, interval=INTERVAL, warmup_steps=0):
    kl_soap = optim.scale_by_kl_soap(
        b1=B1,
        b2=B2,
        factor_decay=FACTOR_DECAY,
        basis_interval=interval,
        basis_warmup_steps=warmup_steps,
    )

    def step(state, grad):
        update, state = kl_soap.update(grad, state)
        return state, update

    return jax.lax.scan(step, kl_soap.init(grads[0]), grads)[1]


def the_papers_updates(grads, interval, warmup_steps):
    """Computes them in float64, with the factors and the momentum in the weights' coordinates."""
    first, *others = grads.astype(float)
    left = (1 - FACTOR_DECAY) * first @ first.T / COLUMNS
    right = (1 - FACTOR_DECAY) * first.T @ first / ROWS
    q_left, q_right = (np.linalg.eigh(factor)[1][:, ::-1] for factor in (left, right))
    left_values, right_values = np.full(ROWS, 0.1), np.full(COLUMNS, 0.1)
    m, v, updates = 0, 0, [np.zeros_like(first)]

    def average(old, new):
        return FACTOR_DECAY * old + (1 - FACTOR_DECAY) * new

    for t, g in enumerate(others, start=1):
        m = B1 * m + (1 - B1) * g
        v = B2 * v + (1 - B2) * (q_left.T @ g @ q_right) ** 2
        adam = q_left.T @ m @ q_right / (1 - B1**t) / (np.sqrt(v / (1 - B2**t)) + 1e-8)
        updates.append(q_left @ adam @ q_right.T)

        new_left = g @ (q_right / right_values @ q_right.T) @ g.T / COLUMNS
        new_right = g.T @ (q_left / left_values @ q_left.T) @ g / ROWS
        left, right = average(left, new_left), average(right, new_right)
        left_values = average(left_values, np.diag(q_left.T @ new_left @ q_left)).clip(min=0.01)
        right_values = average(right_values, np.diag(q_right.T @ new_right @ q_right))
        right_values = right_values.clip(min=0.01)
        if t % interval == 0 or t < warmup_steps:
            q_left, q_right = np.linalg.qr(left @ q_left)[0], np.linalg.qr(right @ q_right)[0]
    return np.stack(updates)


def assert_same_descent(actual, expected, tolerance):
    """Compares the sums of the updates, relative to the largest entry."""
    print(f"largest difference {abs(actual - expected).max() / abs(expected).max():.1e}")
    assert_close(actual, expected, atol=tolerance * abs(expected).max())


@settings(max_examples=20)
@given(
    seed=st.integers(0, 999),
    scale=st.sampled_from(SCALES),
    interval=st.sampled_from([1, 3, 10]),
    warmup_steps=st.sampled_from([0, 7]),
)
def test_it_follows_the_papers_algorithm(seed, scale, interval, warmup_steps):
    grads = gradients(seed, scale)
    actual = np.sum(our_updates(grads, interval, warmup_steps), axis=0)
    expected = np.sum(the_papers_updates(grads, interval, warmup_steps), axis=0)
    assert_same_descent(actual, expected, tolerance=1e-3)


@pytest.mark.parametrize("scale", SCALES)
def test_it_follows_the_authors_code_but_for_adams_bias_correction(scale):
    t = np.arange(1, STEPS)
    without_correction = (1 - B1**t) / np.sqrt(1 - B2**t)
    updates = np.asarray(our_updates(gradients(0, scale)))
    assert not updates[0].any()
    actual = np.tensordot(without_correction, updates[1:], axes=1)
    expected = np.array(json.loads(RECORDING.read_text())[str(scale)])
    assert_same_descent(actual, expected, tolerance=1e-4)


def test_the_factors_converge_to_those_of_a_kronecker_covariance():
    """With G = A X B, and X white noise, the KL divergence is least at L ∝ A Aᵀ and R ∝ Bᵀ B."""
    rng = np.random.default_rng(0)
    a, b = (np.eye(side) + 0.2 * rng.normal(size=(side, side)) for side in (ROWS, COLUMNS))
    grads = (a @ rng.normal(size=(4000, ROWS, COLUMNS)) @ b).astype(np.float32)
    kl_soap = optim.scale_by_kl_soap(factor_decay=0.998)
    state, _ = jax.lax.scan(
        lambda state, grad: (kl_soap.update(grad, state)[1], None), kl_soap.init(grads[0]), grads
    )
    pairs = zip(jax.tree.leaves(state.bases), jax.tree.leaves(state.factors), strict=True)
    left, right = (np.asarray(basis[0] @ factor[0] @ basis[0].T) for basis, factor in pairs)
    covariance = np.kron(a @ a.T, b.T @ b)  # SOAP's factors would miss its scale.
    assert np.linalg.norm(np.kron(left, right) - covariance) < 0.1 * np.linalg.norm(covariance)


def the_authors_descent(path, scale):
    import torch

    weights = torch.zeros(ROWS, COLUMNS, requires_grad=True)
    optimizer = import_file(path).KLOpt(
        [weights],
        lr=1.0,
        betas=(B1, B2),
        shampoo_beta=FACTOR_DECAY,
        weight_decay=0.0,
        precondition_frequency=INTERVAL,
        using_klsoap=True,
        cast_dtype=torch.float32,
    )
    for grad in gradients(0, scale):
        weights.grad = torch.tensor(grad)
        optimizer.step()
    return (-weights.detach().double().numpy()).round(6).tolist()


if __name__ == "__main__":
    recorded = {scale: the_authors_descent(Path(sys.argv[1]), scale) for scale in SCALES}
    RECORDING.write_text(json.dumps(recorded) + "\n")
