"""Takes in a submission or a workload in any form that a caller may give it."""

import functools
import inspect
import os
import re
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import optax

from submissions.core import Settings, Submission, from_optax

from ... import spec, workloads
from ...declaring import PathLike
from ...errors import ShimError
from .objects import Given, Source
from .optax_names import optax_optimizers

SubmissionLike: TypeAlias = (
    PathLike | Submission[Any] | Callable[..., Any] | optax.GradientTransformation | ModuleType
)
WorkloadLike = PathLike | spec.Workload | type[spec.Workload]
Submissions = SubmissionLike | Sequence[SubmissionLike] | Mapping[str, SubmissionLike]
Workloads = WorkloadLike | Sequence[WorkloadLike] | Mapping[str, WorkloadLike]

_KINDS = (
    "a name, the path of a .py file or of a settings file, a Submission, a function "
    "build(settings, context), or a function that returns an optax optimizer"
)


def several(given: Any) -> list[tuple[str | None, Any]]:
    """Returns each item with its label, if it is in a mapping. One item counts as a list of one."""
    if isinstance(given, Mapping):
        return [(str(label), item) for label, item in given.items()]
    is_one = isinstance(given, str | optax.GradientTransformation) or not hasattr(given, "__iter__")
    return [(None, item) for item in ([given] if is_one else given)]


def submission_source(given: object) -> Source:
    """Returns the name, path or wrapped object from which any process can load a submission."""
    if isinstance(given, Given):
        return given
    if isinstance(given, str | os.PathLike):
        return str(os.fspath(given))
    if isinstance(given, ModuleType) and getattr(given, "__file__", None):
        return str(given.__file__)
    if isinstance(given, Submission):
        home = sys.modules.get(getattr(given.build, "__module__", ""))
        if home and home.__package__ == "submissions" and vars(home).get("SUBMISSION") is given:
            return home.__name__.removeprefix("submissions.")
        settings_name = given.settings.__name__.removesuffix("Settings")
        is_own = not given.settings.__module__.startswith(("submissions.", "types"))
        return Given(_snake_case(settings_name if is_own else "") or _name_of(given.build), given)
    if isinstance(given, optax.GradientTransformation):
        return Given("optimizer", given)
    if callable(given) and not isinstance(given, type):
        names = (name for name, function in optax_optimizers().items() if function is given)
        return next(names, None) or Given(_name_of(given), given)
    raise ShimError(f"A {type(given).__name__} is no submission. Give {_KINDS}.")


def submission_of(value: Any) -> Submission[Any]:
    """Returns the `Submission` for an object that `submission_source` has accepted."""
    if isinstance(value, Submission):
        return value
    if isinstance(value, optax.GradientTransformation):
        return from_optax(lambda: value)
    parameters = list(inspect.signature(value).parameters.values())
    required = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if len(required) != 2 or "learning_rate" in required:
        return from_optax(value)
    try:
        settings = typing.get_type_hints(value).get(required[0])
    except (NameError, TypeError):
        settings = None
    has_settings = isinstance(settings, type) and issubclass(settings, Settings)
    return Submission(typing.cast(type[Settings], settings) if has_settings else Settings, value)


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() and name != "build" else "optimizer"


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name).lower()


def workload_source(given: object, name: str | None = None) -> Source:
    """Returns the name, path or wrapped object from which any process can load a workload.

    `name`, if given, replaces the workload's own name.
    """
    if isinstance(given, Given):
        return given
    if isinstance(given, str | os.PathLike):
        reference = str(os.fspath(given))
        return Given(name, workloads.load_workload(reference)[1]) if name else reference
    if isinstance(given, type) and issubclass(given, spec.Workload):
        given = given()
    if not isinstance(given, spec.Workload):
        raise ShimError(
            f"A {type(given).__name__} is no workload. Give a name, the path of a .py file, or an "
            "object from make_workload or from a subclass of spec.Workload."
        )
    if name is None and (builtin := workloads.reference_of(given)):
        return builtin
    return Given(name or workloads.name_of(given), given)
