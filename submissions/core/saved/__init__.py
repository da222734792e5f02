"""The trial: the stored form of its state. Nothing else knows that older forms exist."""

from .form import VERSION, Form, State, is_unstarted, leaves_by_path, unstarted
from .reading import read
from .record import Asked

__all__ = [
    "VERSION",
    "Asked",
    "Form",
    "State",
    "is_unstarted",
    "leaves_by_path",
    "read",
    "unstarted",
]
