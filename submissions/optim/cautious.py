"""Moves a coordinate only when its direction agrees with its gradient."""

import jax
import jax.numpy as jnp
import optax

from ._common import Tree

_SMALLEST_SHARE = 1e-3  # The paper's bound on how far the survivors are scaled up.


def cautious(direction: optax.GradientTransformation) -> optax.GradientTransformation:
    """The cautious form of a `scale_by_*` transformation (Liang et al. 2024, arXiv 2411.16085).

    Each leaf is divided by the share of its entries that survive, which keeps its magnitude.
    """

    def mask(update: jax.Array, grad: jax.Array) -> jax.Array:
        agrees = update * grad > 0
        return jnp.where(agrees, update, 0) / jnp.maximum(agrees.mean(), _SMALLEST_SHARE)

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        updates, state = direction.update(grads, state, params)
        return jax.tree.map(mask, updates, grads), state

    return optax.GradientTransformation(direction.init, update)
