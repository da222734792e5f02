"""Mixed precision for any JAX function: autocast, loss scaling and fp8 scaling."""

from .autocast import autocast, explain
from .casts import to_bf16, to_f16, to_f32
from .fp8 import DelayedScaling, fp8_is_native
from .loss_scale import DynamicLossScale, LossScale, StaticLossScale
from .plan import Operation
from .policy import MODES, Policy

__all__ = [
    "MODES",
    "DelayedScaling",
    "DynamicLossScale",
    "LossScale",
    "Operation",
    "Policy",
    "StaticLossScale",
    "autocast",
    "explain",
    "fp8_is_native",
    "to_bf16",
    "to_f16",
    "to_f32",
]
