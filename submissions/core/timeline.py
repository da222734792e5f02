"""Turns the schedule's settings into step counts, and a step into a learning rate."""

import logging
from typing import NamedTuple

import jax

from .. import optim
from .harness import Workload
from .settings import Settings

_LOG = logging.getLogger(__name__)


class Timeline(NamedTuple):
    """The phases of a run, in steps."""

    horizon: float
    warmup: float
    stable: float
    decay: float


def timeline_of(settings: Settings, workload: Workload) -> Timeline:
    """Rounds on the host, in double precision, to get the same counts as the reference does."""
    horizon = max(int(settings.step_hint_factor * workload.step_hint), 1)
    warmup = settings.warmup_steps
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
    decay = int(rest * settings.decay_steps_factor)
    return Timeline(horizon, warmup, 0, max(decay, 1) if settings.schedule == "cosine" else decay)


def learning_rate(settings: Settings, timeline: Timeline, step: jax.Array) -> jax.Array:
    peak, end = settings.learning_rate, settings.end_factor
    if settings.schedule == "constant":
        return optim.warmup_constant(peak, timeline.warmup)(step)
    if settings.schedule == "cosine":
        return optim.warmup_cosine(peak, timeline.warmup, timeline.decay, end)(step)
    # A linear decay is wsd without a stable phase.
    schedule = optim.warmup_stable_decay(
        peak, timeline.warmup, timeline.stable, timeline.decay, end
    )
    return schedule(step)
