"""Sprint's links that let the run itself set how far a step goes, and which weights it decays."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from .applied import PacedRateState
from .chains import global_norm, own_axes
from .pretrained import has_new_head, is_fine_tuning
from .role import IN, OUT, Role, Roles, size_along
from .spread import UNSPREAD, Spread
from .trees import Params, Scalar, Updates, as_float, ema, safe_sqrt

_MEMORY = 0.97  # Of the running means.
_OUTLIER = 3  # No gradient counts for more than so many typical ones.
_FULL_RATE = 64  # Up to this side, a square matrix has the full rate.
_SLOWEST = 0.25  # A lower factor would fall below the rates that worked at full scale.
_NARROW = 128  # Under a power of the fan-in, a matrix has the full rate up to this one.
_SMALL = 0.56  # Weights below this share of LeCun's scale count as small.
_TABLE_FAN_IN = 64  # A table has no fan-in, so it is measured as if it had this one.
_RAMP = 0.2  # An entry of the update is about 0.3 in size.
_PACE = 3.7 ** (5 / 3)  # The factor is 1 at a distance of 1 / 8.85. Fitted on the zoo.
_NEW_HEAD = 5  # In fine-tuning, a head that was drawn at random may go so many times as far.
_TINY = 1e-30


class TypicalNormState(NamedTuple):
    weight: jax.Array  # The running mean of 1. Dividing by it removes the bias of a start at 0.
    norm: jax.Array


def scale_by_typical_norm(
    limit: Scalar, known_norm: jax.Array | None = None
) -> optax.GradientTransformation:
    """Clips the running mean of the gradient's norm to `limit`, and each norm to three times that.

    Clipping each gradient to one norm makes hard batches count as little as easy ones, which
    biases a run on small batches. Clipping only their running mean has no such bias. A caller
    that has this step's norm passes it as `known_norm`, which saves a kernel for each leaf.
    """

    def update(
        grads: Updates, state: TypicalNormState, params: Params | None = None
    ) -> tuple[Updates, TypicalNormState]:
        norm = global_norm(grads) if known_norm is None else known_norm
        state = ema(state, TypicalNormState(as_float(1), norm), _MEMORY)
        typical = state.norm / state.weight + _TINY
        factor = jnp.minimum(typical, limit) / jnp.maximum(_OUTLIER * typical, norm)
        return jax.tree.map(lambda g: g * factor.astype(g.dtype), grads), state

    return optax.GradientTransformation(lambda _: TypicalNormState(*jnp.zeros(2, "f")), update)


def scale_by_shape(roles: Roles, power: Scalar | None = None) -> optax.GradientTransformation:
    """Slows large matrices towards one spectral norm, or hidden ones by a power of the fan-in."""

    def slowed(update: jax.Array, role: Role) -> jax.Array:
        if power is None:
            return update * min(max(_spectral_factor(role), _SLOWEST), 1)
        fan_in = size_along(role.shape, role.axes, IN) if role.fold else 0
        return update * (_NARROW / fan_in) ** power if fan_in > _NARROW else update

    return optax.stateless(lambda updates, _: jax.tree.map(slowed, updates, roles))


def _spectral_factor(role: Role) -> float:
    """A whitened step has a spectral norm of about √in + √out, and should have √(out / in).

    That is the condition of Yang et al. 2023, arXiv 2310.17813. A head or a table has one long side
    that says nothing of the model's width, so it counts as a square of its other side. The
    condition starves a layer that narrows sharply, so that keeps half the rate of its narrow side.
    """
    if not role.is_matrix or 0 in role.shape:
        return 1
    width = size_along(role.shape, role.axes, OUT if role.kind == "embedding" else IN)
    fan_in, fan_out = role.fold or (width, width)
    exact = 2 * math.sqrt(_FULL_RATE * fan_out / fan_in) / (math.sqrt(fan_in) + math.sqrt(fan_out))
    return max(exact, math.sqrt(_FULL_RATE / max(min(fan_in, fan_out), _FULL_RATE)) / 2)


def scale_by_weight_size(roles: Roles, spread: Spread = UNSPREAD) -> optax.GradientTransformation:
    """A matrix of small weights takes small steps, until it has grown. Zeros still move."""
    return optax.stateless(lambda u, p: jax.tree.map(_slowed_if_small, u, spread.parted(p), roles))


@functools.partial(jax.jit, static_argnums=2)  # Layers of one shape are then traced once.
def _slowed_if_small(update: jax.Array, weights: jax.Array, role: Role) -> jax.Array:
    if not role.is_matrix or not weights.size:
        return update
    fan_in = _TABLE_FAN_IN if role.kind == "embedding" else size_along(role.shape, role.axes, IN)
    scale = safe_sqrt(jnp.mean(jnp.square(weights), own_axes(role), keepdims=True) * fan_in)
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


def scale_by_paced_rate(
    rate: Scalar,
    roles: Roles,
    bounds: tuple[Scalar, Scalar],
    reach: Scalar,
    fine_tuning: bool | None = None,
    *,
    power: Scalar = 0.75,
    by_loss: bool = False,
    known_norm: jax.Array | None = None,
    spread: Spread = UNSPREAD,
) -> optax.GradientTransformationExtraArgs:
    """Descends at `rate` times a factor that follows the stake divided by the gradient's norm.

    The stake is |g·w| of the output layer: the loss's slope as the outputs are scaled. It is
    in the loss's unit, and no constant in the loss changes it. So the quotient is a distance,
    which is short for a sensitive model or a noisy gradient. `update` takes the gradient as `grad`.

    Args:
        rate: The schedule's.
        roles: Those of the parameters.
        bounds: Of the factor.
        reach: In fine-tuning, a typical step goes at most this far along its gradient.
        fine_tuning: If `None`, the first weights show whether they were trained.
        power: Of the distance.
        by_loss: Takes the rule that older checkpoints began with, whose stake is `value`.
        known_norm: The gradient's, if the caller has it.
        spread: Shares the sums among devices.
    """
    may_be_trained = fine_tuning is not False

    def init(params: Params) -> PacedRateState:
        found = is_fine_tuning(params, roles) if fine_tuning is None else fine_tuning
        flags = as_float(found), as_float(may_be_trained and has_new_head(params, roles))
        return PacedRateState._make([*jnp.zeros(4, "f"), *flags, as_float(0)])

    def update(
        updates: Updates,
        state: PacedRateState,
        params: Params | None = None,
        *,
        grad: Updates,
        value: Scalar = 0,
        **_: object,
    ) -> tuple[Updates, PacedRateState]:
        parts = spread.parted(grad), spread.parted(params)
        stake = jnp.abs(as_float(value)) if by_loss else _stake(*parts, roles)
        dots = jax.tree.leaves(jax.tree.map(_dots, grad, updates)) if may_be_trained else []
        slope = jnp.abs(sum(dots, as_float(0)))
        seen = as_float(1), stake, global_norm(grad) if known_norm is None else known_norm, slope
        _weight, stake, norm, slope = means = ema(state[:4], seen, _MEMORY)
        distance = jnp.maximum(stake / (norm + _TINY), _TINY)  # A power has no derivative at 0.
        factor = distance ** (1 / 3) if by_loss else (_PACE * distance) ** power
        free = as_float(rate * jnp.clip(factor, *bounds))
        is_limited = may_be_trained and state.is_fine_tuning > 0
        limit = jnp.where(is_limited, reach * norm / (slope + _TINY), free)
        applied = jnp.minimum(free, limit)
        for_head = jnp.minimum(free, limit * jnp.where(state.has_new_head > 0, _NEW_HEAD, 1))

        def descended(update: jax.Array, role: Role) -> jax.Array:
            return update * -(for_head if role.kind == "head" else applied).astype(update.dtype)

        return jax.tree.map(descended, updates, roles), PacedRateState._make(
            [*means, *state[4:6], applied]
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _stake(grads: Updates, params: Params, roles: Roles) -> jax.Array:
    """Without a head, as where a table is tied, it is the largest of any matrix, or else vector."""
    leaves = list(zip(*map(jax.tree.leaves, (grads, params, roles)), strict=True))
    # A last layer that is as wide as a table may be a block's, with that table for the real head.
    widths = {role.shape[-1] for *_, role in leaves if role.kind == "embedding" and role.shape}
    heads = [leaf for leaf in leaves if leaf[2].kind == "head" and _fan_out(leaf[2]) not in widths]
    chosen = heads or [leaf for leaf in leaves if leaf[2].is_matrix] or leaves
    dots = (jnp.abs(_dots(grad, weights, own_axes(role))) for grad, weights, role in chosen)
    # Arithmetic on scalars joins the update's kernels, where a concatenation would hold them up.
    largest = (jnp.max(x, initial=0) if x.ndim else x for x in dots)
    return functools.reduce(jnp.maximum, largest, as_float(0))


def _fan_out(head: Role) -> int:
    return (dataclasses.replace(head, kind="hidden").fold or (0, 0))[1]


@functools.partial(jax.jit, static_argnums=2)
def _dots(a: jax.Array, b: jax.Array, axes: tuple[int, ...] | None = None) -> jax.Array:
    return as_float(jnp.sum(a * b, axes))
