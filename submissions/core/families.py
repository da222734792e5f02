"""The settings that the Adam family and the SGD family share."""

from dataclasses import dataclass
from typing import ClassVar

from ..optim.baseline import BASELINE
from .hyperparameters import setting
from .settings import ScheduleName, Settings


@dataclass(frozen=True, kw_only=True)
class AdamSettings(Settings):
    """Adam's hyperparameters, with the defaults of the benchmark's self-tuning NAdamW baseline."""

    SELF_TUNING: ClassVar[dict[str, object]] = {**Settings.SELF_TUNING, "dropout_rate": 0.1}

    learning_rate: float = BASELINE.learning_rate
    weight_decay: float = BASELINE.weight_decay
    beta1: float = setting(
        BASELINE.beta1, "Decay of the gradient's average.", at_least=0, below=1, search=True
    )
    beta2: float = setting(
        BASELINE.beta2, "Decay of the squared gradient's average.", at_least=0, below=1, search=True
    )
    epsilon: float = setting(1e-8, "Added to the denominator.", above=0)


@dataclass(frozen=True, kw_only=True)
class MomentumSettings(Settings):
    """SGD with momentum, on the benchmark's linear schedule."""

    IGNORED: ClassVar[dict[str, str]] = {
        **Settings.IGNORED,
        "beta2": "this algorithm keeps no second moment",
    }

    learning_rate: float = 0.1
    schedule: ScheduleName = "linear"
    warmup_factor: float = 0.05
    decay_steps_factor: float = 0.9
    end_factor: float = 0.01
    weight_decay: float = 1e-5
    beta1: float = setting(0.9, "Decay of the momentum.", at_least=0, below=1, search=True)
