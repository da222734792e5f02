"""The phases of a run in steps, and the learning rate at each step."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..optim import schedules
from .settings import Settings, total_steps_of
from .workload import Workload

if TYPE_CHECKING:
    from .step_config import StepConfig

_LOG = logging.getLogger(__name__)
# Fractions of the time budget. The clock waits for the first, so that compiling does not use up
# the warm-up. In the second, which ends the run, the inverse schedule falls to its end.
_CLOCK_DELAY, _COOLDOWN = 1 / 3, 1 / 5


class Phases(NamedTuple):
    """The lengths of a schedule and of its phases, in steps."""

    total: float
    warmup: float
    stable: float
    decay: float


def phases_of(settings: Settings, workload: Workload) -> Phases:
    """Rounds on the host, in double precision, to get the same counts as the reference does."""
    total, warmup = total_steps_of(settings, workload), settings.warmup_steps
    if warmup is None:
        warmup = int(settings.warmup_factor * total)
    if warmup > total:
        _LOG.warning(
            "The warm-up (%d steps) is longer than the schedule (%d), so the learning rate will "
            "not reach its peak in time. Set warmup_factor below 1 to scale it with the workload.",
            warmup,
            total,
        )
    rest = max(total - warmup, 0)
    if settings.schedule == "wsd":
        decay = max(int(rest * settings.cooldown_factor), 1)
        return Phases(total, warmup, stable=max(rest - decay, 0), decay=decay)
    return Phases(total, warmup, stable=0, decay=max(int(rest * settings.decay_steps_factor), 1))


def learning_rate_at(
    config: StepConfig, state: Mapping[str, jax.Array], budget_used: ArrayLike | None = None
) -> jax.Array:
    """Returns the next step's learning rate. An echoed batch counts as `echo_worth` of a step."""
    settings = config.settings
    steps, echoed = state["step"].astype(jnp.float32), state["repeats"].astype(jnp.float32)
    position = steps - (1 - settings.echo_worth) * echoed
    return learning_rate(settings, config.phases, position, budget_used)


def learning_rate(
    settings: Settings, phases: Phases, step: jax.Array, budget_used: ArrayLike | None = None
) -> jax.Array:
    """Returns the schedule's value at a step.

    With `budget_used`, the fraction of the time that is spent, the clock has a position on the
    schedule too. The later of the two counts, so only a run that is too slow is hurried.
    """
    if budget_used is not None:
        by_clock = phases.total * (jnp.asarray(budget_used) - _CLOCK_DELAY) / (1 - _CLOCK_DELAY)
        step = jnp.maximum(step.astype(jnp.float32), jnp.minimum(by_clock, phases.total))
    peak, end = settings.learning_rate, settings.end_factor
    if settings.schedule == "constant":
        return schedules.warmup_constant(peak, phases.warmup)(step)
    if settings.schedule == "cosine":
        return schedules.warmup_cosine(peak, phases.warmup, phases.decay, end)(step)
    if settings.schedule == "quadratic":
        return schedules.warmup_quadratic(peak, phases.warmup, phases.decay, end)(step)
    if settings.schedule == "inverse":  # Only the clock knows when such a run ends.
        left = 1.0 if budget_used is None else (1 - jnp.asarray(budget_used)) / _COOLDOWN
        value = schedules.warmup_inverse(peak, phases.warmup, phases.decay, end)(step)
        return value * jnp.clip(left, end, 1)
    # A linear decay is wsd without a stable phase.
    wsd = schedules.warmup_stable_decay(peak, phases.warmup, phases.stable, phases.decay, end)
    return wsd(step)
