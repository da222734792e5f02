"""Per-tensor scaling for fp8 (Micikevicius et al. 2022, arXiv 2209.05433).

A tensor's *range* is the magnitude that is mapped to the format's largest value. Current scaling
takes it from the tensor itself. Delayed scaling takes it from earlier steps, so that the cast need
not wait for a pass over the whole tensor.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

State = dict[str, jax.Array]

_TINY = 1e-30  # Keeps the scale of a vanishing tensor finite.
_FIRST_NATIVE_CUDA = (8, 9)  # Ada; an A100 is 8.0.


def fp8_is_native(device: object = None) -> bool:
    """Returns whether the device, by default the first, multiplies in fp8. Others emulate it."""
    capability = str(getattr(device or jax.devices()[0], "compute_capability", "")).split(".")
    is_cuda = all(part.isdigit() for part in capability)
    return is_cuda and tuple(map(int, capability)) >= _FIRST_NATIVE_CUDA


def amax(x: jax.Array) -> jax.Array:
    """Returns the largest finite magnitude, so that one inf does not flush all else to zero."""
    return jnp.max(jnp.where(jnp.isfinite(x), jnp.abs(x), 0), initial=0)


def quantize(x: jax.Array, dtype: DTypeLike, value_range: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns `q` and `unit`, with `x ≈ q * unit`. A range of zero means unknown: no scaling.

    Values beyond the range saturate, since e4m3 would make them NaN. Values that were not finite
    become NaN, since saturating those would hide a bad step.
    """
    largest = float(jnp.finfo(dtype).max)
    unit = jnp.where(value_range > 0, jnp.maximum(value_range, _TINY) / largest, 1)
    scaled = jnp.clip(x * (1 / unit), -largest, largest)
    return jnp.where(jnp.isfinite(x), scaled, jnp.nan).astype(dtype), unit


@dataclasses.dataclass(frozen=True)
class DelayedScaling:
    """Keeps a range for the two operands and the gradient of each fp8 matmul.

    Pass `ranges(state)` to `autocast` and differentiate with respect to it as well. Its "gradient"
    is the amax of each tensor in that pass: hand that to `update`, never to an optimizer.

    Attributes:
        history: A range covers the largest amax of this many steps.
        margin: Headroom, in powers of two.
        interval: Steps between changes of the ranges.
        capacity: Matmuls that have a range; further ones use current scaling. It is fixed so that
            the state can be made, and restored, before any batch has been seen.
    """

    history: int = 16
    margin: int = 0
    interval: int = 1
    capacity: int = 512

    def __post_init__(self) -> None:
        if min(self.history, self.interval, self.capacity) < 1 or self.margin < 0:
            raise ValueError(f"history, interval and capacity start at 1, and margin at 0: {self}")

    def init(self) -> State:
        """Returns a state in which no range is known yet."""
        return {
            "amax_history": jnp.zeros((self.history, self.capacity, 3), jnp.float32),
            "ranges": jnp.zeros((self.capacity, 3), jnp.float32),
            "count": jnp.zeros((), jnp.int32),
        }

    def ranges(self, state: State) -> jax.Array:
        """Returns the ranges to pass to `autocast` as `fp8_ranges`."""
        return state["ranges"]

    def update(self, state: State, observed: jax.Array) -> State:
        """Records one step's amaxes, and sets the ranges that are due to the history's maximum."""
        history = state["amax_history"].at[state["count"] % self.history].set(observed)
        count = state["count"] + 1
        wanted = history.max(axis=0) * 2.0**self.margin
        due = (count % self.interval == 0) | (state["ranges"] == 0)
        ranges = jnp.where(due & (wanted > 0) & jnp.isfinite(wanted), wanted, state["ranges"])
        return {"amax_history": history, "ranges": ranges, "count": count}


def repeat_ranges(ranges: jax.Array, times: int) -> jax.Array:
    """Returns a copy for each iteration of a loop, whose gradients join by max and not by sum."""

    @jax.custom_vjp
    def repeat(ranges: jax.Array) -> jax.Array:
        return jnp.broadcast_to(ranges, (times, *ranges.shape))

    repeat.defvjp(lambda r: (repeat(r), None), lambda _, seen: (seen.max(axis=0, initial=0),))
    return repeat(ranges)
