"""Plain optax transformations and schedules. Every numeric argument may be traced."""

from .nadam import scale_by_nadam
from .schedules import (
    gpt3_schedule,
    warmup_constant,
    warmup_cosine,
    warmup_linear,
    warmup_stable_decay,
)

__all__ = [
    "gpt3_schedule",
    "scale_by_nadam",
    "warmup_constant",
    "warmup_cosine",
    "warmup_linear",
    "warmup_stable_decay",
]
