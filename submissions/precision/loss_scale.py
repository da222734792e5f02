"""Loss scaling, which keeps small gradients within float16's range (arXiv 1710.03740)."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")

State = dict[str, jax.Array]

# Within these, the scale and its reciprocal are both ordinary float32 numbers.
_SMALLEST, _LARGEST = 2.0**-100, 2.0**100


def _require(name: str, value: float, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= value <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")


@dataclasses.dataclass(frozen=True)
class LossScale:
    """The base class of loss scales. The object is constant, and its state is a dict of arrays."""

    def init(self) -> State:
        """Returns the first state."""
        return {}

    def value(self, state: State) -> jax.Array:
        """Returns the current scale, in float32."""
        raise NotImplementedError

    def scale(self, state: State, loss: jax.Array) -> jax.Array:
        """Returns the loss times the scale, in float32."""
        return loss.astype(jnp.float32) * self.value(state)

    def unscale(self, state: State, grads: T) -> T:
        """Returns the gradients over the scale, in float32. Call it before any norm or clipping."""
        factor = 1 / self.value(state)
        return jax.tree.map(lambda g: g.astype(jnp.float32) * factor, grads)

    def update(self, state: State, finite: jax.Array) -> State:
        """Returns the state after a step whose gradients were, or were not, all finite."""
        return state


@dataclasses.dataclass(frozen=True)
class StaticLossScale(LossScale):
    """A scale that never changes."""

    fixed_scale: float

    def __post_init__(self) -> None:
        _require("a fixed scale", self.fixed_scale, _SMALLEST, _LARGEST)

    def value(self, state: State) -> jax.Array:
        """Returns the fixed scale."""
        return jnp.asarray(float(self.fixed_scale), jnp.float32)


@dataclasses.dataclass(frozen=True)
class DynamicLossScale(LossScale):
    """Shrinks at each overflow, and grows after `growth_interval` steps in a row without one."""

    initial_scale: float = 2.0**15
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    min_scale: float = 1.0
    max_scale: float = 2.0**24

    def __post_init__(self) -> None:
        _require("min_scale", self.min_scale, _SMALLEST, _LARGEST)
        _require("max_scale", self.max_scale, self.min_scale, _LARGEST)
        name = "initial_scale, which min_scale and max_scale bound,"
        _require(name, self.initial_scale, self.min_scale, self.max_scale)
        _require("growth_factor", self.growth_factor, 1, 2**20)
        _require("backoff_factor", self.backoff_factor, 2**-20, 1)
        _require("growth_interval", self.growth_interval, 1, 2**30)
        if self.growth_interval != math.floor(self.growth_interval):
            raise ValueError(f"growth_interval must be a whole number, not {self.growth_interval}")

    def init(self) -> State:
        """Returns the initial scale, and a count of the finite steps in a row."""
        scale = jnp.asarray(float(self.initial_scale), jnp.float32)
        return {"scale": scale, "good_steps": jnp.zeros((), jnp.int32)}

    def value(self, state: State) -> jax.Array:
        """Returns the current scale."""
        return state["scale"]

    def update(self, state: State, finite: jax.Array) -> State:
        """Returns the state with the scale grown, shrunk or kept."""
        good_steps = jnp.where(finite, state["good_steps"] + 1, 0)
        grow = good_steps >= int(self.growth_interval)
        factor = jnp.where(finite, jnp.where(grow, self.growth_factor, 1.0), self.backoff_factor)
        scale = jnp.clip(state["scale"] * factor, float(self.min_scale), float(self.max_scale))
        return {"scale": scale, "good_steps": jnp.where(grow, 0, good_steps)}


def parse_loss_scale(value: Any) -> LossScale:
    """Reads "dynamic", a fixed number, or a mapping of `DynamicLossScale`'s fields."""
    if isinstance(value, LossScale):
        return value
    if isinstance(value, str) and value.strip().lower() == "dynamic":
        return DynamicLossScale()
    if isinstance(value, numbers.Real):
        return StaticLossScale(value)  # type: ignore[arg-type]
    keys = [field.name for field in dataclasses.fields(DynamicLossScale)]
    if isinstance(value, Mapping) or hasattr(value, "to_dict"):
        if unknown := [key for key in value if key not in keys]:
            raise ValueError(f"{unknown[0]!r} is not among the keys {', '.join(keys)}")
        return DynamicLossScale(**value)
    raise ValueError(f'it must be "dynamic", a number, or a mapping with keys of {", ".join(keys)}')
