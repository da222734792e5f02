"""What folders and tables call a workload object."""

import re

from .. import spec
from ..errors import ShimError
from .base import SmallWorkload


def name_of(workload: spec.Workload) -> str:
    """Returns the name that the workload was given, or else that of its class in snake case."""
    if isinstance(workload, SmallWorkload) and workload.name:
        return workload.name
    word_boundary = r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
    return re.sub(word_boundary, "_", type(workload).__name__).lower().strip("_")


def check_name(name: object) -> None:
    """Raises `ShimError` unless a workload's name can name a folder."""
    if not (isinstance(name, str) and re.fullmatch(r"\w([\w.-]{0,58}\w)?", name)):
        raise ShimError(
            f"name is {name!r}, which cannot name a folder. Give up to 60 letters, digits and "
            "underscores, with dots or hyphens only between them."
        )
