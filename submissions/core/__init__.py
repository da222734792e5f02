"""The shared training step, and what makes an algorithm a submission. Start at `step.py`."""

from ..optim.role import Role
from .families import AdamSettings, MomentumSettings
from .from_optax import from_optax
from .hyperparameters import HyperparameterError, setting
from .settings import RunInfo, ScheduleName, Settings, ShardingName
from .step import Gradient, init_state, train_step
from .step_config import Context, StepConfig
from .submission import Submission

__all__ = [
    "AdamSettings",
    "Context",
    "Gradient",
    "HyperparameterError",
    "MomentumSettings",
    "Role",
    "RunInfo",
    "ScheduleName",
    "Settings",
    "ShardingName",
    "StepConfig",
    "Submission",
    "from_optax",
    "init_state",
    "setting",
    "train_step",
]
