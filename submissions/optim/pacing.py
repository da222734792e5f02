"""Lets the run itself set how far a step goes, and which weights it decays."""

import jax
import jax.numpy as jnp
import optax

from .role import IN, STACK, Role, size_along
from .trees import Params, Scalar, Updates, as_float

_MEMORY = 0.97  # Of the running means of the loss and of the gradient's norm.
_OUTLIER = 3  # No gradient counts for more than so many typical ones.
_SLOWEST = 0.2  # The lowest factor on the rate.
_WITHOUT_LOSS = 0.7  # The factor in a loop that does not pass its loss.
_SMALL = 0.56  # Weights below this share of LeCun's scale count as small.
_TABLE_FAN_IN = 64  # A table has no fan-in, so it is measured as if it had this one.
_RAMP = 0.2  # An entry of the update is about 0.3 in size.
_TINY = 1e-30


def new_levels() -> jax.Array:
    """The running sums of 1, of the loss and of the gradient's norm. Zeros mean no history."""
    return jnp.zeros(3, jnp.float32)


def with_step(levels: jax.Array, loss: Scalar | None, grad_norm: Scalar) -> jax.Array:
    size = jnp.abs(as_float(0 if loss is None else loss))
    size = jnp.where(jnp.isfinite(size), size, levels[1] / (levels[0] + _TINY))
    return _MEMORY * levels + (1 - _MEMORY) * jnp.stack([as_float(1), size, as_float(grad_norm)])


def gradient_weight(levels: jax.Array, grad_norm: Scalar, clip: Scalar) -> jax.Array:
    """Gives a clipped gradient back its size relative to the recent ones, within the limit.

    Clipping each gradient to one norm makes hard batches count as little as easy ones, which
    biases a run on small batches. Clipping only their running mean has no such bias.
    """
    typical = levels[2] / levels[0] + _TINY
    unclipping = jnp.maximum(grad_norm / clip, 1)
    return unclipping * (jnp.minimum(typical, clip) / jnp.maximum(_OUTLIER * typical, grad_norm))


def rate_factor(levels: jax.Array, power: Scalar, highest: Scalar) -> jax.Array:
    """A power of the loss divided by the gradient's norm.

    That quotient is the distance over which the loss would fall to 0 at its present slope. It is
    short for a sensitive model or a noisy gradient, and does not depend on the loss's unit.
    """
    factor = jnp.clip((levels[1] / (levels[2] + _TINY)) ** power, _SLOWEST, highest)
    return jnp.where(levels[1] > 0, factor, _WITHOUT_LOSS)


def slowed_if_small(update: jax.Array, weights: jax.Array, role: Role, power: Scalar) -> jax.Array:
    """A matrix of small weights takes small steps, until it has grown. Zeros still move."""
    if not role.is_matrix or not weights.size:
        return update
    fan_in = _TABLE_FAN_IN if role.kind == "embedding" else size_along(role.shape, role.axes, IN)
    own_axes = tuple(axis for axis, letter in enumerate(role.axes) if letter != STACK)
    scale = jnp.sqrt(jnp.mean(jnp.square(weights), own_axes, keepdims=True) * fan_in)
    return update * (jnp.clip(scale / _SMALL, 0.03, 1) ** power).astype(update.dtype)


def cautious(
    decay: optax.GradientTransformation, share: Scalar, caution: Scalar = 1
) -> optax.GradientTransformation:
    """Applies `share` of a decay, and only where the update shrinks the weight too.

    The decay then never holds a weight below the size that the loss asks for (Chen et al. 2025,
    arXiv 2510.12402). With a `caution` of 0 it applies everywhere.
    """

    def exposed(update: jax.Array, weights: jax.Array) -> jax.Array:
        # A ramp in place of a threshold, which rounding could flip.
        opposed = jnp.clip(0.5 - update * jnp.sign(weights) / _RAMP, 0, 1)
        whole, spared = (jnp.asarray(x, weights.dtype) for x in (share, share * caution))
        return weights * (whole - spared * opposed)

    def update(
        updates: Updates, state: optax.OptState, params: Params | None = None
    ) -> tuple[Updates, optax.OptState]:
        return decay.update(updates, state, jax.tree.map(exposed, updates, params))

    return optax.GradientTransformation(decay.init, update)
