"""The step: the phases of a run in steps, and the learning rate at each."""

import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .. import optim
from ..optim.schedules import warmup_inverse
from .settings import Settings
from .workload import Workload

_LOG = logging.getLogger(__name__)
_GRACE = 1 / 3  # Compiling and a slow start must not eat the warm-up.
_COOLDOWN = 1 / 5  # The share of the time in which the inverse schedule falls to its end.


class Timeline(NamedTuple):
    """The phases of a run, in steps."""

    horizon: float
    warmup: float
    stable: float
    decay: float


def horizon_of(settings: Settings, workload: Workload) -> int:
    return max(int(settings.step_hint_factor * workload.step_hint), 1)


def timeline_of(settings: Settings, workload: Workload) -> Timeline:
    """Rounds on the host, in double precision, to get the same counts as the reference does."""
    horizon, warmup = horizon_of(settings, workload), settings.warmup_steps
    if warmup is None:
        warmup = int(settings.warmup_factor * horizon)
    if warmup > horizon:
        _LOG.warning(
            "The warm-up (%d steps) is longer than the horizon (%d), so the rate will not reach "
            "its peak in time. Set warmup_factor below 1 to scale it with the workload.",
            warmup,
            horizon,
        )
    rest = max(horizon - warmup, 0)
    if settings.schedule == "wsd":
        decay = max(int(rest * settings.cooldown_factor), 1)
        return Timeline(horizon, warmup, max(rest - decay, 0), decay)
    return Timeline(horizon, warmup, 0, max(int(rest * settings.decay_steps_factor), 1))


def echoed_rate(
    settings: Settings,
    timeline: Timeline,
    step: jax.Array,
    repeats: jax.Array,
    budget_used: ArrayLike | None = None,
) -> jax.Array:
    """A repeated batch brings little news, so it advances the schedule little.

    Its noise adds to that of the batch's first use, so the rate is also lower.
    """
    steps, repeated = step.astype(jnp.float32), repeats.astype(jnp.float32)
    rate = learning_rate(
        settings, timeline, steps - (1 - settings.echo_worth) * repeated, budget_used
    )
    return rate * (1 - repeated / jnp.maximum(steps, 1)) ** settings.echo_rate_power


def learning_rate(
    settings: Settings, timeline: Timeline, step: jax.Array, budget_used: ArrayLike | None = None
) -> jax.Array:
    """`budget_used` is the time spent, as a share of the deadline, if the clock is to count.

    The clock's own position stays at 0 for a while, then runs to the horizon by the deadline. The
    schedule is read at whichever position is further on, so a run that keeps pace never notices.
    """
    if budget_used is not None:
        by_clock = timeline.horizon * (jnp.asarray(budget_used) - _GRACE) / (1 - _GRACE)
        step = jnp.maximum(step.astype(jnp.float32), jnp.minimum(by_clock, timeline.horizon))
    peak, end = settings.learning_rate, settings.end_factor
    if settings.schedule == "constant":
        return optim.warmup_constant(peak, timeline.warmup)(step)
    if settings.schedule == "cosine":
        return optim.warmup_cosine(peak, timeline.warmup, timeline.decay, end)(step)
    if settings.schedule == "quadratic":
        return optim.warmup_quadratic(peak, timeline.warmup, timeline.decay, end)(step)
    if settings.schedule == "inverse":  # Only the clock knows when such a run ends.
        left = 1.0 if budget_used is None else (1 - jnp.asarray(budget_used)) / _COOLDOWN
        rate = warmup_inverse(peak, timeline.warmup, timeline.decay, end)(step)
        return rate * jnp.clip(left, end, 1)
    # A linear decay is wsd without a stable phase.
    schedule = optim.warmup_stable_decay(
        peak, timeline.warmup, timeline.stable, timeline.decay, end
    )
    return schedule(step)
