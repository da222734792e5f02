"""What an algorithm module needs to become a submission."""

from .context import Context
from .fields import HyperparameterError, setting
from .settings import AdamSettings, MomentumSettings, Settings
from .submission import Submission

__all__ = [
    "AdamSettings",
    "Context",
    "HyperparameterError",
    "MomentumSettings",
    "Settings",
    "Submission",
    "setting",
]
