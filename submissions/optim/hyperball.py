"""Hyperball: steps of a fixed relative length, on a sphere, in place of weight decay."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from .dtypes import in_float32
from .moments import safe_sqrt
from .trees import Params, Scalar, Updates

_SMALLEST_NORM = 1e-12  # A direction of zero must stay zero.


class HyperballState(NamedTuple):
    """The radius of each leaf's sphere."""

    radii: Params  # Each leaf's initial norm.


def _norm(x: jax.Array) -> jax.Array:
    return safe_sqrt(jnp.sum(jnp.square(x)))


def scale_by_hyperball(learning_rate: Scalar) -> optax.GradientTransformation:
    """Returns Hyperball's step, which keeps each matrix on a sphere.

    See Wen et al. 2025, "Fantastic Pretraining Optimizers and Where to Find Them II".
    Each leaf W keeps its initial Frobenius norm r. Given a direction U:

        V = W - learning_rate · r · U / ‖U‖
        W ← r · V / ‖V‖

    It ends a chain, in place of both the weight decay and `optax.scale(-learning_rate)`. A leaf
    that starts at zero could never move on its sphere, so it takes the step -learning_rate · U.

    Args:
        learning_rate: The length of a step, as a fraction of the leaf's norm.
    """

    def step(direction: jax.Array, weights: jax.Array, radius: jax.Array) -> jax.Array:
        length = learning_rate * radius / jnp.maximum(_norm(direction), _SMALLEST_NORM)
        moved = weights - length * direction
        projected = moved * (radius / jnp.maximum(_norm(moved), _SMALLEST_NORM))
        return jnp.where(radius > 0, projected - weights, -learning_rate * direction)

    def init(params: Params) -> HyperballState:
        return HyperballState(radii=jax.tree.map(_norm, params))

    def update(
        directions: Updates, state: HyperballState, params: Params | None = None
    ) -> tuple[Updates, HyperballState]:
        if params is None:
            raise ValueError("Hyperball needs the parameters: update(directions, state, params).")
        return jax.tree.map(step, directions, params, state.radii), state

    return in_float32(init, update, on_matrices=True)
