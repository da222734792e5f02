"""The step: the loss scale and the fp8 ranges that the precision keys ask for."""

import dataclasses

import jax
import jax.numpy as jnp

from .. import precision
from .settings import Settings
from .state import TrainState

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

    loss_scale: precision.LossScale | None
    delayed: precision.DelayedScaling | None

    def with_initial_state(self, state: TrainState) -> TrainState:
        if self.loss_scale and (initial := self.loss_scale.init()):
            state = {**state, "loss_scale": initial}
        return {**state, "fp8": self.delayed.init()} if self.delayed else state

    def scale_to_log(self, state: TrainState) -> list[jax.Array]:
        return [self.loss_scale.value(state.get("loss_scale", {}))] if self.loss_scale else []

    def fp8_ranges(self, state: TrainState) -> jax.Array | None:
        return self.delayed.ranges(state["fp8"]) if self.delayed else None

    def after_good_step(self, state: TrainState, fp8_amax: jax.Array | None) -> TrainState:
        if self.delayed is None or fp8_amax is None:
            return state
        return {**state, "fp8": self.delayed.update(state["fp8"], fp8_amax)}

    def after_any_step(
        self, state: TrainState, finite: jax.Array, n_valid: jax.Array
    ) -> TrainState:
        """A batch without a valid example says nothing about the scale, and leaves it alone."""
        if self.loss_scale is None or "loss_scale" not in state:
            return state
        old, new = state["loss_scale"], self.loss_scale.update(state["loss_scale"], finite)
        kept = jax.tree.map(lambda a, b: jnp.where(n_valid > 0, a, b), new, old)
        return {**state, "loss_scale": kept}


def scalers_of(settings: Settings) -> Scalers:
    policy = precision.Policy(settings.precision)
    default = precision.DynamicLossScale() if policy.mode == "float16" else None
    loss_scale, delayed = settings.loss_scale or default, None
    if policy.is_fp8 and settings.fp8_scaling == "delayed":
        delayed = precision.DelayedScaling(
            settings.fp8_amax_history, settings.fp8_margin, settings.fp8_update_interval
        )
    return Scalers(None if isinstance(loss_scale, precision.NoLossScale) else loss_scale, delayed)
