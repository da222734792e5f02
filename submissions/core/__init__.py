"""What an algorithm module needs to become a submission."""

from .context import Context
from .fields import HyperparameterError, setting
from .gradients import Gradient
from .roles import Role
from .settings import AdamSettings, MomentumSettings, ScheduleName, Settings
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
    "Submission",
    "setting",
]
