"""The step: the loss scale and the fp8 ranges that the precision keys ask for."""

import dataclasses

import jax
import jax.numpy as jnp

from .. import precision
from .settings import Settings
from .state import Scales

# The hyperparameters that choose the precision.
PRECISION_KEYS = (
    "precision",
    "loss_scale",
    "fp8_scaling",
    "fp8_amax_history",
    "fp8_margin",
    "fp8_update_interval",
)


@dataclasses.dataclass(frozen=True)
class Scalers:
    """Their state sits beside the optimizer's, out of reach of clipping, decay and averaging."""

    loss_scale: precision.LossScale | None
    delayed: precision.DelayedScaling | None

    def init(self) -> Scales:
        loss_scale, fp8 = (part.init() if part else {} for part in (self.loss_scale, self.delayed))
        return Scales(loss_scale=loss_scale, fp8=fp8)

    def scale_to_log(self, scales: Scales) -> list[jax.Array]:
        return [self.loss_scale.value(scales["loss_scale"])] if self.loss_scale else []

    def fp8_ranges(self, scales: Scales) -> jax.Array | None:
        return self.delayed.ranges(scales["fp8"]) if self.delayed else None

    def next_fp8(self, scales: Scales, amax: jax.Array | None) -> dict[str, jax.Array]:
        old = scales["fp8"]
        return self.delayed.update(old, amax) if self.delayed and amax is not None else old

    def next_loss_scale(
        self, scales: Scales, finite: jax.Array, n_valid: jax.Array
    ) -> dict[str, jax.Array]:
        """A batch without a valid example says nothing about the scale, and leaves it alone."""
        old = scales["loss_scale"]
        new = self.loss_scale.update(old, finite) if self.loss_scale else old
        return jax.tree.map(lambda a, b: jnp.where(n_valid > 0, a, b), new, old)


def scalers_of(settings: Settings) -> Scalers:
    policy = precision.Policy(settings.precision)
    default = precision.DynamicLossScale() if policy.mode == "float16" else None
    loss_scale, delayed = settings.loss_scale or default, None
    if policy.is_fp8 and settings.fp8_scaling == "delayed":
        delayed = precision.DelayedScaling(
            settings.fp8_amax_history, settings.fp8_margin, settings.fp8_update_interval
        )
    return Scalers(loss_scale, delayed)
