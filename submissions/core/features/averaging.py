"""Running averages of the weights (Ajroldi et al. 2025, arXiv 2502.06761)."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from ...optim.transforms import growing_step_size
from ...optim.trees import widened
from ..optional import StepFeature
from ..step import TrainState
from ..step_config import StepConfig
from ..workload import Params

if TYPE_CHECKING:
    from ..optional import UpdateFn


class WeightAverage(StepFeature):
    """After each update, it averages the weights that the algorithm offers for evaluation."""

    def initial_state(self, config: StepConfig, params: Params) -> TrainState:
        return {"average": average_of(config).init(widened(params))}

    def wrap_update(self, inner: UpdateFn, config: StepConfig) -> UpdateFn:
        def update(state: TrainState, params: Params) -> tuple[TrainState, Params]:
            state, params = inner(state, params)
            offered = params
            if eval_params := config.submission.eval_params:
                offered = eval_params(config.settings, state["optimizer"], params)
            average = average_of(config).update(state["average"], offered, state["step"])
            return {**state, "average": average}, params

        return update


@dataclasses.dataclass(frozen=True)
class ExponentialAverage:
    """At first this is the plain mean of the steps so far, so that the start leaves no bias."""

    step_size: Callable[[jax.Array], float | jax.Array]  # One minus the decay, by the step.

    def init(self, params: Params) -> Params:
        return params

    def update(self, average: Params, params: Params, step: jax.Array) -> Params:
        count = step.astype(jnp.float32)  # It starts at 1.
        size = jnp.maximum(self.step_size(count), 1 / count)
        return jax.tree.map(lambda a, p: a + size.astype(a.dtype) * (p - a), average, params)

    def value(self, average: Params, step: jax.Array) -> Params:
        return average


@dataclasses.dataclass(frozen=True)
class WindowAverage:
    """The mean of the current weights and of those at the last few multiples of `interval`."""

    snapshots: int
    interval: jax.Array

    def init(self, params: Params) -> Params:
        return jax.tree.map(lambda p: jnp.broadcast_to(p, (self.snapshots, *p.shape)), params)

    def update(self, ring: Params, params: Params, step: jax.Array) -> Params:
        slot = self._intervals_before(step) % self.snapshots
        return jax.tree.map(lambda r, p: r.at[slot].set(p), ring, params)

    def value(self, ring: Params, step: jax.Array) -> Params:
        filled = jnp.arange(self.snapshots) <= self._intervals_before(step)
        return jax.tree.map(
            lambda r: jnp.mean(r, axis=0, where=filled.reshape(-1, *[1] * (r.ndim - 1))), ring
        )

    def _intervals_before(self, step: jax.Array) -> jax.Array:
        return jnp.maximum(step - 1, 0) // self.interval


def average_of(config: StepConfig) -> ExponentialAverage | WindowAverage:
    """Returns the average that `weight_average` names."""
    settings = config.settings
    span = jnp.maximum(settings.average_span_factor * config.phases.total, 1)
    if settings.weight_average == "ema":
        size = 1 / span if settings.average_decay is None else 1 - settings.average_decay
        return ExponentialAverage(lambda step: size)
    if settings.weight_average == "growing":
        factor = settings.average_span_factor
        return ExponentialAverage(lambda step: growing_step_size(factor, step))
    interval = jnp.maximum(jnp.round(span / settings.average_snapshots), 1).astype(jnp.int32)
    return WindowAverage(settings.average_snapshots, interval)
