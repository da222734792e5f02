"""Finds the workloads that a user's file defines."""

import copy
import inspect
from pathlib import Path
from types import ModuleType

from .. import spec
from ..errors import ShimError
from ..importing import import_file
from .base import SmallWorkload
from .own.made import MadeWorkload


def defined_in(path: Path) -> list[str]:
    """Returns the names of the file's workload objects, or else those of its workload classes."""
    module = import_file(path)
    return list(_objects(module, chosen="") or _complete(_classes(module, chosen="")))


def load_from(path: Path, chosen: str) -> spec.Workload:
    """Returns the workload named `chosen`, or the file's only one if that is empty."""
    module = import_file(path)
    objects = _objects(module, chosen)
    if len(objects) > 1:
        raise ShimError(f"{path} defines {', '.join(objects)}. Choose one: {path}:NAME.")
    if objects:
        # A trial may change its facts, such as the step hint, and the module is imported only once.
        return copy.copy(objects.popitem()[1])
    classes = _classes(module, chosen)
    complete = _complete(classes)
    if len(complete) == 1:
        return complete.popitem()[1]()
    if complete:
        raise ShimError(f"{path} defines {', '.join(complete)}. Choose one: {path}:CLASS.")
    if classes:
        name, cls = classes.popitem()
        raise ShimError(f"{path}: {name} must define {', '.join(sorted(cls.__abstractmethods__))}.")
    raise ShimError(
        f"{path} defines no {chosen or 'class'} that extends spec.Workload. Define one, or "
        f"write `{chosen or 'workload'} = make_workload(...)`."
    )


def _objects(module: ModuleType, chosen: str) -> dict[str, SmallWorkload]:
    """Returns what `make_workload` and `builtin` made, each under the first of its names."""
    objects: dict[str, SmallWorkload] = {}
    for name, value in vars(module).items():
        if not isinstance(value, SmallWorkload) or chosen not in ("", name):
            continue
        is_made = isinstance(value, MadeWorkload) or value.reference is not None
        if is_made and value not in objects.values():
            objects[name] = value
    return objects


def _classes(module: ModuleType, chosen: str) -> dict[str, type[spec.Workload]]:
    return {
        name: value
        for name, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, spec.Workload)
        if (name == chosen if chosen else value.__module__ == module.__name__)
    }


def _complete(classes: dict[str, type[spec.Workload]]) -> dict[str, type[spec.Workload]]:
    return {name: cls for name, cls in classes.items() if not inspect.isabstract(cls)}
