"""Gives a chain what the shared step gives a submission: clipping, a schedule and an average."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from .dtypes import compensated, compensation_of, zero_compensation
from .moments import safe_sqrt
from .transforms import growing_step_size
from .trees import Params, Scalar, Updates, as_float, cast_like, widened, zero_count

_NEVER = 2**31 - 1  # A step that no run reaches.
_CLIP_EPSILON = 1e-6  # As in the benchmark's reference.


class ScheduledState(NamedTuple):
    """The step count, and what is needed to notice that the caller changes the learning rate."""

    steps: jax.Array
    given: jax.Array  # The caller's last learning rate.
    taken_over: jax.Array  # The step at which the caller first changed it.
    rate: jax.Array  # The learning rate that the last update applied.
    inner: optax.OptState


def with_schedule(
    chain_at: Callable[[jax.Array], optax.GradientTransformation],
    learning_rate: Scalar | optax.Schedule,
    default_schedule: optax.Schedule,
    warmup_steps: Scalar,
    can_change: bool,
) -> optax.GradientTransformation:
    """Returns an optimizer that builds its chain anew from each step's learning rate.

    Args:
        chain_at: Builds the chain from a learning rate.
        learning_rate: A number that multiplies `default_schedule`, or a schedule that replaces it.
        default_schedule: A schedule with a peak of 1.
        warmup_steps: The length of its warm-up.
        can_change: Whether the number may differ between steps, which is how
            `optax.inject_hyperparams` passes a schedule. A change at step 1 turns the default
            schedule off. A later one freezes it where it stands, once the warm-up is over.
    """

    def init(params: Params) -> ScheduledState:
        zero = as_float(0)
        return ScheduledState(
            steps=zero_count(),
            given=zero,
            taken_over=jnp.int32(_NEVER),
            rate=zero,
            inner=chain_at(zero).init(params),
        )

    def update(
        grads: Updates, state: ScheduledState, params: Params | None = None
    ) -> tuple[Updates, ScheduledState]:
        steps, changed_at = state.steps, state.taken_over
        given = as_float(learning_rate(steps) if callable(learning_rate) else learning_rate)
        if can_change:
            has_changed = (steps > 0) & (given != state.given)
            changed_at = jnp.minimum(changed_at, jnp.where(has_changed, steps, _NEVER))
        is_callers_schedule = callable(learning_rate) | (changed_at == 1)
        reached = jnp.minimum(
            as_float(steps), jnp.maximum(as_float(changed_at), as_float(warmup_steps))
        )
        step_size = given * jnp.where(is_callers_schedule, 1, as_float(default_schedule(reached)))
        chain = optax.with_extra_args_support(chain_at(step_size))
        updates, inner = chain.update(grads, state.inner, params, grad=grads)
        return updates, ScheduledState(
            steps=steps + 1,
            given=given,
            taken_over=changed_at,
            rate=as_float(step_size),
            inner=inner,
        )

    return optax.GradientTransformation(init, update)


class AverageState(NamedTuple):
    """A weight average that lags one update behind. `averaged_params` brings it up to date."""

    averaged: jax.Array  # The number of updates.
    share: jax.Array  # The weight that the next parameters get in the average.
    average: Params  # Of the parameters before the last update.
    inner: optax.OptState


def with_growing_average(
    optimizer: optax.GradientTransformation, span_factor: Scalar
) -> optax.GradientTransformation:
    """Returns the optimizer with an average of the weights that spans a fraction of the run.

    It averages the parameters that the next `update` receives, and not `params + updates`, since
    a later transformation in the caller's chain may still change the updates.
    """

    def init(params: Params) -> AverageState:
        average = jax.tree.map(jnp.copy, widened(params))
        return AverageState(
            averaged=zero_count(), share=as_float(1), average=average, inner=optimizer.init(params)
        )

    def update(
        grads: Updates, state: AverageState, params: Params | None = None
    ) -> tuple[Updates, AverageState]:
        def moved(old: jax.Array, weights: jax.Array) -> jax.Array:
            return old + state.share.astype(old.dtype) * (weights - old)

        updates, inner = optimizer.update(grads, state.inner, params)
        average = jax.tree.map(moved, state.average, widened(params))
        count = state.averaged + 1
        step_size = growing_step_size(as_float(span_factor), as_float(count))
        step_size = jnp.maximum(step_size, 1 / as_float(count))  # At most a uniform average.
        return updates, AverageState(averaged=count, share=step_size, average=average, inner=inner)

    return optax.GradientTransformation(init, update)


class Float32WeightsState(NamedTuple):
    """The Kahan compensation of the half-precision weights, and the optimizer's state."""

    remainders: Params | None
    inner: optax.OptState


def with_float32_weights(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Lets a whole optimizer train bfloat16 or float16 parameters as if they were float32.

    The optimizer sees float32 gradients and weights. Kahan compensation keeps each weight's
    rounding error, so updates too small to change the weight add up until they do. Other
    parameters cost nothing.
    """
    inner = optax.with_extra_args_support(optimizer)

    def init(params: Params) -> Float32WeightsState:
        return Float32WeightsState(zero_compensation(params), inner.init(widened(params)))

    def update(
        grads: Updates, state: Float32WeightsState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, Float32WeightsState]:
        if params is None:
            raise ValueError("This optimizer needs the parameters: update(grads, state, params).")
        weights = compensated(params, state.remainders)
        updates, inner_state = inner.update(widened(grads), state.inner, weights, **extra)

        if state.remainders is None:
            return cast_like(updates, params), Float32WeightsState(None, inner_state)

        def step(p: jax.Array, u: jax.Array, compensation: jax.Array | None) -> jax.Array:
            if compensation is None:
                return u.astype(p.dtype)
            return jax.lax.optimization_barrier((u + compensation).astype(p.dtype))

        steps = jax.tree.map(step, params, updates, state.remainders)
        rounded = optax.apply_updates(params, steps)
        exact = optax.apply_updates(weights, updates)
        return steps, Float32WeightsState(compensation_of(rounded, exact), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def clip(limit: Scalar | None) -> optax.GradientTransformation:
    """Clips the gradient to a global norm as the shared step does, unless `limit` is `None`."""

    def clipped(grads: Updates, _params: Params | None) -> Updates:
        if limit is None:
            return grads
        squares = [as_float(jnp.sum(jnp.square(leaf))) for leaf in jax.tree.leaves(grads)]
        factor = jnp.minimum(limit / (safe_sqrt(as_float(sum(squares))) + _CLIP_EPSILON), 1)
        return jax.tree.map(lambda g: g * factor.astype(g.dtype), grads)

    return optax.stateless(clipped)
