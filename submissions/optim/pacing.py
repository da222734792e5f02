"""Sprint's links that let the run itself set how far a step goes, and which weights it decays."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from .chains import global_norm
from .role import IN, STACK, Role, Roles, size_along
from .trees import Params, Scalar, Updates, as_float, ema, nodes_of

_MEMORY = 0.97  # Of the running means of the loss and of the gradient's norm.
_OUTLIER = 3  # No gradient counts for more than so many typical ones.
_NARROW = 128  # Up to this fan-in, a matrix has the full rate.
_SMALL = 0.56  # Weights below this share of LeCun's scale count as small.
_TABLE_FAN_IN = 64  # A table has no fan-in, so it is measured as if it had this one.
_RAMP = 0.2  # An entry of the update is about 0.3 in size.
_SLOWEST = 0.2  # The lowest factor on the rate.
_WITHOUT_LOSS = 0.7  # The factor in a loop that does not pass its loss.
_TINY = 1e-30


class TypicalNormState(NamedTuple):
    weight: jax.Array  # The running mean of 1. Dividing by it removes the bias of a start at 0.
    norm: jax.Array


def scale_by_typical_norm(limit: Scalar) -> optax.GradientTransformation:
    """Clips the running mean of the gradient's norm to `limit`, and each norm to three times that.

    Clipping each gradient to one norm makes hard batches count as little as easy ones, which
    biases a run on small batches. Clipping only their running mean has no such bias.
    """

    def update(
        grads: Updates, state: TypicalNormState, params: Params | None = None
    ) -> tuple[Updates, TypicalNormState]:
        norm = global_norm(grads)
        state = ema(state, TypicalNormState(as_float(1), norm), _MEMORY)
        typical = state.norm / state.weight + _TINY
        factor = jnp.minimum(typical, limit) / jnp.maximum(_OUTLIER * typical, norm)
        return jax.tree.map(lambda g: g * factor.astype(g.dtype), grads), state

    return optax.GradientTransformation(lambda _: TypicalNormState(*jnp.zeros(2, "f")), update)


def scale_by_fan_in(roles: Roles, power: Scalar) -> optax.GradientTransformation:
    """A hidden matrix takes smaller steps the more inputs it sums."""

    def slowed(update: jax.Array, role: Role) -> jax.Array:
        fan_in = role.fold[0] if role.fold else 0
        return update * (_NARROW / fan_in) ** power if fan_in > _NARROW else update

    return optax.stateless(lambda updates, _: jax.tree.map(slowed, updates, roles))


def scale_by_weight_size(roles: Roles) -> optax.GradientTransformation:
    """A matrix of small weights takes small steps, until it has grown. Zeros still move."""
    return optax.stateless(lambda u, params: jax.tree.map(_slowed_if_small, u, params, roles))


@functools.partial(jax.jit, static_argnums=2)  # Layers of one shape are then traced once.
def _slowed_if_small(update: jax.Array, weights: jax.Array, role: Role) -> jax.Array:
    if not role.is_matrix or not weights.size:
        return update
    fan_in = _TABLE_FAN_IN if role.kind == "embedding" else size_along(role.shape, role.axes, IN)
    own_axes = tuple(axis for axis, letter in enumerate(role.axes) if letter != STACK)
    scale = jnp.sqrt(jnp.mean(jnp.square(weights), own_axes, keepdims=True) * fan_in)
    return update * jnp.sqrt(jnp.clip(scale / _SMALL, 0.03, 1)).astype(update.dtype)


def cautious_decay(
    decay: optax.GradientTransformation, share: Scalar
) -> optax.GradientTransformation:
    """Applies `share` of a stateless decay, and only where the update shrinks the weight too.

    The decay then never holds a weight below the size that the loss asks for (Chen et al. 2025,
    arXiv 2510.12402).
    """

    def update(updates: Updates, params: Params | None) -> Updates:
        exposed = jax.tree.map(lambda u, p: _exposed(u, p, share), updates, params)
        return decay.update(updates, optax.EmptyState(), exposed)[0]

    return optax.stateless(update)


@jax.jit
def _exposed(update: jax.Array, weights: jax.Array, share: Scalar) -> jax.Array:
    # A ramp in place of a threshold, which rounding could flip.
    agreement = jnp.clip(0.5 + update * jnp.sign(weights) / _RAMP, 0, 1)
    return weights * agreement * jnp.asarray(share, weights.dtype)


class PacedRateState(NamedTuple):
    weight: jax.Array  # The running means of 1, of the loss and of the gradient's norm.
    loss: jax.Array
    norm: jax.Array
    rate: jax.Array  # What the last update applied.


def scale_by_paced_rate(rate: Scalar, highest: Scalar) -> optax.GradientTransformationExtraArgs:
    """Descends at `rate` times the cube root of the loss divided by the gradient's norm.

    That quotient is the distance over which the loss would fall to 0 at its present slope. It is
    short for a sensitive model or a noisy gradient, and does not depend on the loss's unit.
    `update` takes the loss as `value` and the gradient as `grad`.
    """

    def update(
        updates: Updates,
        state: PacedRateState,
        params: Params | None = None,
        *,
        grad: Updates,
        value: Scalar | None = None,
        **_: object,
    ) -> tuple[Updates, PacedRateState]:
        size = jnp.abs(as_float(0 if value is None else value))
        size = jnp.where(jnp.isfinite(size), size, state.loss / (state.weight + _TINY))
        weight, loss, norm = ema(state[:3], (as_float(1), size, global_norm(grad)), _MEMORY)
        factor = jnp.clip((loss / (norm + _TINY)) ** (1 / 3), _SLOWEST, highest)
        applied = as_float(rate * jnp.where(loss > 0, factor, _WITHOUT_LOSS))
        updates = jax.tree.map(lambda u: u * -applied.astype(u.dtype), updates)
        return updates, PacedRateState(weight, loss, norm, applied)

    return optax.GradientTransformationExtraArgs(
        lambda _: PacedRateState(*jnp.zeros(4, "f")), update
    )


def applied_rate(state: optax.OptState, scheduled: Scalar) -> Scalar:
    """Returns the rate of the last update, which is the scheduled one unless a link paced it."""
    return next((node.rate for node in nodes_of(PacedRateState, state)), scheduled)
