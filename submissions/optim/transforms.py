"""Small transformations that the whole optimizers put around a direction."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from .moments import safe_sqrt
from .role import STACK, Role, Roles
from .trees import Params, Scalar, Updates, as_float

_CLIP_EPSILON = 1e-6  # As in the benchmark's reference.


def clip(limit: Scalar | None) -> optax.GradientTransformation:
    """Clips the gradient to a global norm as the shared step does, unless `limit` is `None`."""

    def clipped(grads: Updates, _params: Params | None) -> Updates:
        if limit is None:
            return grads
        squares = [as_float(jnp.sum(jnp.square(leaf))) for leaf in jax.tree.leaves(grads)]
        factor = jnp.minimum(limit / (safe_sqrt(as_float(sum(squares))) + _CLIP_EPSILON), 1)
        return jax.tree.map(lambda g: g * factor.astype(g.dtype), grads)

    return optax.stateless(clipped)


def sparing_frozen(
    decay: optax.GradientTransformation, roles: Roles
) -> optax.GradientTransformationExtraArgs:
    """Applies a stateless decay, but not to a parameter whose gradient `grad` is zero throughout.

    Each slice of a stack counts alone. Looking at the gradient, and not at the direction, lets
    XLA do this in the pass that takes the gradient's norm.
    """

    def update(
        updates: Updates,
        state: optax.OptState,
        params: Params | None = None,
        *,
        grad: Updates,
        **_: object,
    ) -> tuple[Updates, optax.OptState]:
        return decay.update(updates, state, jax.tree.map(_if_trained, grad, params, roles))

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


@functools.partial(jax.jit, static_argnums=2)  # Layers of one shape are then traced once.
def _if_trained(grad: jax.Array, weights: jax.Array, role: Role) -> jax.Array:
    return jnp.where(jnp.sum(jnp.square(grad), own_axes(role), keepdims=True) > 0, weights, 0)


def own_axes(role: Role) -> tuple[int, ...] | None:
    """Returns the axes of each matrix in a stack, or `None` for all of a vector's."""
    return tuple(axis for axis, letter in enumerate(role.axes) if letter != STACK) or None


def named_chain(
    links: Mapping[str, optax.GradientTransformation],
) -> optax.GradientTransformationExtraArgs:
    """As optax's, but its state is a plain dict in every version, which flax can save."""
    chain = optax.chain(*links.values())

    def update(
        grads: Updates, state: dict[str, Any], params: Params | None = None, **extra: Any
    ) -> tuple[Updates, dict[str, Any]]:
        updates, states = chain.update(grads, [state[name] for name in links], params, **extra)
        return updates, dict(zip(links, states, strict=True))

    return optax.GradientTransformationExtraArgs(
        lambda params: dict(zip(links, chain.init(params), strict=True)), update
    )


def growing_step_size(span_factor: Scalar, count: jax.Array) -> jax.Array:
    """The rate of an average that spans a share of the steps so far (arXiv 1212.1824)."""
    return 1 / (1 + span_factor * (count - 1))
