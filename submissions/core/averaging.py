"""The step: running averages of the weights (Ajroldi et al. 2025, arXiv 2502.06761)."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ..optim.chains import averaged, growing_rate
from .settings import Settings
from .workload import Params


@dataclasses.dataclass(frozen=True)
class ExponentialAverage:
    rate: Callable[[jax.Array], float | jax.Array]  # One minus the decay, at each step.

    def init(self, params: Params) -> Params:
        return params

    def update(self, average: Params, params: Params, step: jax.Array) -> Params:
        """`step` counts from 1."""
        count = step.astype(jnp.float32)
        return averaged(average, params, self.rate(count), count)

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
        slot = self._turn(step) % self.snapshots
        return jax.tree.map(lambda r, p: r.at[slot].set(p), ring, params)

    def value(self, ring: Params, step: jax.Array) -> Params:
        filled = jnp.arange(self.snapshots) <= self._turn(step)
        return jax.tree.map(
            lambda r: jnp.mean(r, axis=0, where=filled.reshape(-1, *[1] * (r.ndim - 1))), ring
        )

    def _turn(self, step: jax.Array) -> jax.Array:
        return jnp.maximum(step - 1, 0) // self.interval


def average_of(settings: Settings, horizon: float) -> ExponentialAverage | WindowAverage | None:
    span = jnp.maximum(settings.average_span_factor * horizon, 1)
    if settings.weight_average == "ema":
        rate = 1 / span if settings.average_decay is None else 1 - settings.average_decay
        return ExponentialAverage(lambda step: rate)
    if settings.weight_average == "growing":
        return ExponentialAverage(lambda step: growing_rate(settings.average_span_factor, step))
    if settings.weight_average == "window":
        interval = jnp.maximum(jnp.round(span / settings.average_snapshots), 1).astype(jnp.int32)
        return WindowAverage(settings.average_snapshots, interval)
    return None
