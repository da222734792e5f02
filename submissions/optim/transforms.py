"""Small transformations that the whole optimizers put around a direction."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from .role import STACK, Role, Roles
from .trees import Params, Scalar, Updates


def decay_unless_frozen(
    decay: optax.GradientTransformation, roles: Roles
) -> optax.GradientTransformationExtraArgs:
    """Applies a stateless weight decay, except to parameters whose gradient `grad` is all zero.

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
    return jnp.where(jnp.sum(jnp.square(grad), matrix_axes(role), keepdims=True) > 0, weights, 0)


def matrix_axes(role: Role) -> tuple[int, ...] | None:
    """Returns the axes of each matrix in a stack, or `None` for all of a vector's."""
    return tuple(axis for axis, letter in enumerate(role.axes) if letter != STACK) or None


def named_chain(
    transformations: Mapping[str, optax.GradientTransformation],
) -> optax.GradientTransformationExtraArgs:
    """Chains the transformations. Unlike optax's, its state is always a dict that flax saves."""
    chain = optax.chain(*transformations.values())

    def init(params: Params) -> dict[str, Any]:
        return dict(zip(transformations, chain.init(params), strict=True))

    def update(
        grads: Updates, state: dict[str, Any], params: Params | None = None, **extra: Any
    ) -> tuple[Updates, dict[str, Any]]:
        updates, states = chain.update(
            grads, [state[name] for name in transformations], params, **extra
        )
        return updates, dict(zip(transformations, states, strict=True))

    return optax.GradientTransformationExtraArgs(init, update)


def growing_step_size(span_factor: Scalar, count: jax.Array) -> jax.Array:
    """Returns the step size of an average over a fraction of the steps (arXiv 1212.1824)."""
    return 1 / (1 + span_factor * (count - 1))
