"""Does for a chain in a loop of your own what the shared step does: the schedule, the average."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from .transforms import growing_step_size
from .trees import Params, Scalar, Updates, as_float, widened, zero_count

_NEVER = 2**31 - 1


class ScheduledState(NamedTuple):
    steps: jax.Array
    given: jax.Array  # The caller's last rate.
    taken_over: jax.Array  # The step at which the caller first changed the rate.
    rate: jax.Array  # What the last update applied.
    inner: optax.OptState


def on_schedule(
    at_rate: Callable[[jax.Array], optax.GradientTransformation],
    learning_rate: Scalar | optax.Schedule,
    share_at: optax.Schedule,
    warmup: Scalar,
    can_change: bool,
) -> optax.GradientTransformation:
    """Builds the chain for each step, from that step's rate.

    A number is the peak of `share_at`, and a schedule replaces it. `optax.inject_hyperparams`
    hands a schedule over as a number that changes, so one that `can_change` ends `share_at` too: at
    once if it changes from the start, and else where it stands, after the warm-up.
    """

    def init(params: Params) -> ScheduledState:
        zero, inner = as_float(0), at_rate(as_float(0)).init(params)
        return ScheduledState(zero_count(), zero, jnp.int32(_NEVER), zero, inner)

    def update(
        grads: Updates, state: ScheduledState, params: Params | None = None
    ) -> tuple[Updates, ScheduledState]:
        steps, since = state.steps, state.taken_over
        given = as_float(learning_rate(steps) if callable(learning_rate) else learning_rate)
        if can_change:
            since = jnp.minimum(
                since, jnp.where((steps > 0) & (given != state.given), steps, _NEVER)
            )
        is_own = callable(learning_rate) | (since == 1)
        reached = jnp.minimum(as_float(steps), jnp.maximum(as_float(since), as_float(warmup)))
        rate = given * jnp.where(is_own, 1, as_float(share_at(reached)))
        chain = optax.with_extra_args_support(at_rate(rate))
        updates, inner = chain.update(grads, state.inner, params, grad=grads)
        return updates, ScheduledState(steps + 1, given, since, as_float(rate), inner)

    return optax.GradientTransformation(init, update)


class AverageState(NamedTuple):
    averaged: jax.Array  # The number of updates.
    share: jax.Array  # What the weights after the last of them count for.
    average: Params  # Of the weights before it.
    inner: optax.OptState


def with_growing_average(
    optimizer: optax.GradientTransformation, span_factor: Scalar
) -> optax.GradientTransformation:
    """Averages the weights that the loop brings back, since a later link may alter the update."""

    def init(params: Params) -> AverageState:
        average = jax.tree.map(jnp.copy, widened(params))
        return AverageState(zero_count(), as_float(1), average, optimizer.init(params))

    def update(
        grads: Updates, state: AverageState, params: Params | None = None
    ) -> tuple[Updates, AverageState]:
        def moved(old: jax.Array, weights: jax.Array) -> jax.Array:
            return old + state.share.astype(old.dtype) * (weights - old)

        updates, inner = optimizer.update(grads, state.inner, params)
        average, count = jax.tree.map(moved, state.average, widened(params)), state.averaged + 1
        rate = growing_step_size(as_float(span_factor), as_float(count))
        return updates, AverageState(count, jnp.maximum(rate, 1 / as_float(count)), average, inner)

    return optax.GradientTransformation(init, update)
