"""Describes the public interface of whichever checkout is imported."""

import dataclasses
import enum
import importlib
import inspect
import pkgutil

from absl import flags

import submissions
from algoperf_shim.cli import main

PACKAGES = [f"submissions.{name}" for name in ("core", "optim", "precision", "sharding")]
OFFICIAL_NAMES = [f"algoperf_shim.{n}" for n in ("spec", "param_utils", "jax_sharding_utils")]


def arguments(function):
    """Each as [name, kind, default]. A default that is no plain value shows only that it exists."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, (int, float, str, type(None))) else "optional"

    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, default(p.default)] for p in parameters]


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith(("submissions", "algoperf_shim"))


def describe(name, value):
    """Yields each public name in or under `value`, with its arguments if it can be called."""
    is_enum = isinstance(value, enum.EnumMeta)
    callable_ = (inspect.isroutine(value) or inspect.isclass(value)) and is_ours(value)
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    yield name, arguments(value) if callable_ and not (is_enum or is_error) else None
    if inspect.isclass(value) and is_ours(value):
        members = {key for base in value.__mro__ if is_ours(base) for key in vars(base)}
        members |= set(getattr(value, "__dataclass_fields__", ()))
        for key in sorted(key for key in members if not key.startswith("_")):
            member = getattr(value, key, None)
            is_method = inspect.isfunction(member) and is_ours(member)
            yield f"{name}.{key}", arguments(member) if is_method else None


def submission_modules():
    names = (m.name for m in pkgutil.iter_modules(submissions.__path__) if not m.ispkg)
    return [importlib.import_module(f"submissions.{name}") for name in sorted(names)]


def names():
    found = {}
    for module in (*map(importlib.import_module, PACKAGES + OFFICIAL_NAMES), *submission_modules()):
        own = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
            or inspect.ismethod(value)
            or key in ("SUBMISSION", "BATCH_SIZES")
        ]
        for key in getattr(module, "__all__", [key for key in own if not key.startswith("_")]):
            found.update(describe(f"{module.__name__}.{key}", getattr(module, key)))
    return found


def command_flags():
    found = {}
    for command, (module, _) in main._COMMANDS.items():
        values = flags.FlagValues()
        importlib.import_module(f"algoperf_shim.cli.{module}").define_flags(values)
        found[command] = {name: values[name].default for name in values}
    return found


def keys():
    return {
        module.__name__: [field.name for field in dataclasses.fields(module.SUBMISSION.settings)]
        for module in submission_modules()
    }
