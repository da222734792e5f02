"""The links that the shared step and the whole optimizers put around a direction."""

import jax
import jax.numpy as jnp
import optax

from .role import Roles
from .trees import Params, Scalar, Updates, as_float

_CLIP_EPSILON = 1e-6  # As in the benchmark's reference.


def leaf_squares(tree: Updates) -> list[jax.Array]:
    """Returns each leaf's squared norm, in float32."""
    return [as_float(jnp.sum(jnp.square(leaf))) for leaf in jax.tree.leaves(tree)]


def clipped(grads: Updates, norm: jax.Array, limit: Scalar) -> Updates:
    factor = jnp.minimum(limit / (norm + _CLIP_EPSILON), 1)
    return jax.tree.map(lambda g: g * factor.astype(g.dtype), grads)


def add_decay_by_role(decay: Scalar, roles: Roles) -> optax.GradientTransformation:
    """Adds `decay * p` to the matrices. Unlike `optax.masked`, it has no state of its own."""

    def init(params: Params) -> optax.EmptyState:
        jax.tree.map(lambda *_: None, roles, params)  # `on_matrices` then passes the whole tree.
        return optax.EmptyState()

    def decayed(role: Roles, update: Updates, weights: Params) -> Updates:
        if not role.is_matrix:
            return update
        return jax.tree.map(lambda u, p: u + decay * p, update, weights)

    return optax.GradientTransformation(
        init, lambda updates, state, params: (jax.tree.map(decayed, roles, updates, params), state)
    )


def growing_rate(span_factor: Scalar, count: jax.Array) -> jax.Array:
    """The rate of an average that spans a share of the steps so far (arXiv 1212.1824)."""
    return 1 / (1 + span_factor * (count - 1))


def averaged(average: Params, weights: Params, rate: Scalar, count: jax.Array) -> Params:
    """`count` starts at 1. Early on this is the plain mean, so the start leaves no bias."""
    share = jnp.maximum(rate, 1 / count)
    return jax.tree.map(lambda a, p: a + share.astype(a.dtype) * (p - a), average, weights)
