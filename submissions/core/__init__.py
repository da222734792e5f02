"""The shared training step, and what an algorithm module needs to become a submission.

Start at `step.py`. Each file has one of four jobs, which its docstring names first:

    Authoring   What an author writes against. It touches no device.
    The step    What runs on the device. It sees traced values only.
    The trial   What runs on the host, between the runner and the step.
    Placement   Where arrays live.
"""

from ..optim.role import Role
from .algorithm import Context
from .fields import HyperparameterError, setting
from .from_optax import from_optax
from .gradients import Gradient
from .settings import AdamSettings, MomentumSettings, ScheduleName, Settings, ShardingName
from .step import init_state, train_step
from .step_config import StepConfig
from .submission import Submission

__all__ = [
    "AdamSettings",
    "Context",
    "Gradient",
    "HyperparameterError",
    "MomentumSettings",
    "Role",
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
