"""`jax.grad` passes through a few steps of each matrix optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from submissions import optim

X, Y, W = np.random.default_rng(0).normal(size=(3, 8, 8)).astype("f")
X[:, 0] = 0  # One row of the matrix never has a gradient.
START = {"mix": {"kernel": W}, "unused": {"kernel": W[:4]}}


def descending(*direction):
    return lambda rate: optax.chain(*direction, optax.scale(-rate))


OPTIMIZERS = {
    "muon": lambda rate: optim.muon(20, rate, dtype="float32", grad_clip=1.0),
    "soap": lambda rate: optim.soap(20, rate, basis_interval=2),
    "shampoo": lambda rate: optim.shampoo(20, rate, root_interval=2),
    "sprint": lambda rate: optim.sprint(20, rate),
    "kl_soap": descending(optim.scale_by_kl_soap()),
    "normuon": descending(optim.scale_by_muon(), optim.scale_by_neuron_rms()),
    "hyperball": lambda rate: optax.chain(optim.scale_by_muon(), optim.scale_by_hyperball(rate)),
}


def loss(params):
    return jnp.mean((X @ params["mix"]["kernel"] - Y) ** 2)


def final_loss(rate, start, make):
    optimizer = make(rate)

    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return (optax.apply_updates(params, updates), state), None

    return loss(jax.lax.scan(step, (start, optimizer.init(start)), length=4)[0][0])


@pytest.mark.parametrize(
    "name",
    [x if x == "soap" else pytest.param(x, marks=pytest.mark.slow) for x in OPTIMIZERS],
)
def test_the_derivative_is_finite_and_near_a_finite_difference(name):
    both = jax.jit(jax.value_and_grad(final_loss, (0, 1)), static_argnums=2)
    (_, (by_rate, by_start)), (lower, _), (upper, _) = (
        both(rate, START, OPTIMIZERS[name]) for rate in (0.01, 0.009, 0.011)
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(by_start))
    from_zeros = both(0.01, jax.tree.map(np.zeros_like, START), OPTIMIZERS[name])[1]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(from_zeros))
    assert float(by_rate) == pytest.approx(float(upper - lower) / 0.002, rel=0.1)


def test_orthogonalising_zero_has_a_finite_derivative():
    slope = jax.grad(lambda x: jnp.sum(optim.orthogonalize(x) ** 2))(jnp.zeros((4, 4)))
    assert np.isfinite(slope).all()
