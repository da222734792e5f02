"""Connects the precision keys to the step: the scalers that they ask for, and their state."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from .. import precision
from .settings import Settings

# The hyperparameters that choose the precision, and the entries of the state that belong to them.
PRECISION_KEYS = (
    "precision",
    "loss_scale",
    "fp8_scaling",
    "fp8_amax_history",
    "fp8_margin",
    "fp8_update_interval",
)
SCALER_STATE = ("loss_scale", "fp8")


@dataclasses.dataclass(frozen=True)
class Scalers:
    """Their state sits beside the optimizer's, out of reach of clipping, decay and averaging."""

    loss_scale: precision.LossScale
    delayed: precision.DelayedScaling | None

    def init(self) -> dict[str, Any]:
        parts = {"loss_scale": self.loss_scale.init(), "fp8": self.delayed and self.delayed.init()}
        return {name: part for name, part in parts.items() if part}

    def scale(self, state: dict[str, Any]) -> jax.Array | None:
        if isinstance(self.loss_scale, precision.NoLossScale):
            return None
        return self.loss_scale.value(state.get("loss_scale", {}))

    def fp8_ranges(self, state: dict[str, Any]) -> jax.Array | None:
        return None if self.delayed is None else self.delayed.ranges(state["fp8"])

    def after_good_step(self, state: dict[str, Any], fp8_amax: Any) -> dict[str, Any]:
        return {} if self.delayed is None else {"fp8": self.delayed.update(state["fp8"], fp8_amax)}

    def after_any_step(
        self, state: dict[str, Any], finite: jax.Array, n_valid: jax.Array
    ) -> dict[str, Any]:
        """A batch without a valid example says nothing about the scale."""
        if "loss_scale" not in state:
            return {}
        old, new = state["loss_scale"], self.loss_scale.update(state["loss_scale"], finite)
        return {"loss_scale": jax.tree.map(lambda a, b: jnp.where(n_valid > 0, a, b), new, old)}


def scalers_of(settings: Settings) -> Scalers:
    policy = precision.Policy(settings.precision)
    default = precision.DynamicLossScale() if policy.mode == "float16" else precision.NoLossScale()
    delayed = None
    if policy.is_fp8 and settings.fp8_scaling == "delayed":
        delayed = precision.DelayedScaling(
            settings.fp8_amax_history, settings.fp8_margin, settings.fp8_update_interval
        )
    return Scalers(settings.loss_scale or default, delayed)
