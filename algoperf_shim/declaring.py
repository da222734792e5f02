"""How an option is declared, once, for Python and for the command line.

A command's options are the fields of a dataclass. The function in `api` gets its signature from
that class, and `cli` gets its flags from it.
"""

import dataclasses
import functools
import inspect
import numbers
import os
import textwrap
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

import numpy as np

from .errors import ShimError, did_you_mean

PathLike = str | os.PathLike[str]

A = TypeVar("A")
P = ParamSpec("P")
R = TypeVar("R")


def option(
    default: Any,
    doc: str,
    *,
    above: float | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
    flag: str | bool = True,
) -> Any:
    """Declares a field of a `Declared` class.

    Args:
        default: The value if the option is not given, or is given as `None`.
        doc: The text for `--help` and for the function's docstring.
        above: With `at_least` and `at_most`, the range of a number.
        flag: The flag's name if it differs from the field's, or False if there is no flag.
    """
    metadata = {"doc": doc, "above": above, "at_least": at_least, "at_most": at_most, "flag": flag}
    return dataclasses.field(default=default, metadata=metadata)


class Option(NamedTuple):
    """An option holds the name, the types, the default and the help text of one field."""

    name: str
    types: tuple[Any, ...]  # The members of its union, without `None`.
    default: Any
    doc: str
    above: float | None
    at_least: float | None
    at_most: float | None
    flag: str | bool

    @property
    def choices(self) -> tuple[str, ...]:
        """Returns the allowed values if the option is a `Literal`, and else nothing."""
        first = self.types[0]
        return typing.get_args(first) if typing.get_origin(first) is Literal else ()

    def read(self, value: Any) -> Any:
        """Returns the value in Python's own types, or raises `ShimError`."""
        if value is None:
            return self.default
        if self.types == (str, os.PathLike[str]):
            if not isinstance(value, str | os.PathLike):
                raise ShimError(f"{self.name} is {value!r}. Give a path.")
            return os.fspath(value)
        value = in_plain_types(value)
        if self.choices and value not in self.choices:
            raise ShimError(f"{self.name} is {value!r}. Give one of: {', '.join(self.choices)}.")
        if self.types in ((int,), (float,)):
            self._check_number(value)
        return value

    def _check_number(self, value: Any) -> None:
        is_whole = self.types == (int,)
        if (
            isinstance(value, numbers.Integral if is_whole else numbers.Real)
            and abs(float(value)) < float("inf")
            and (self.above is None or float(value) > self.above)
            and (self.at_least is None or float(value) >= self.at_least)
            and (self.at_most is None or float(value) <= self.at_most)
        ):
            return
        bounds = {"above": self.above, "at least": self.at_least, "at most": self.at_most}
        limits = " and ".join(f"{word} {x:,}" for word, x in bounds.items() if x is not None)
        noun = "a whole number" if is_whole else "a number"
        raise ShimError(f"{self.name} is {value!r}. Give {noun} {limits}".strip() + ".")


def in_plain_types(value: Any) -> Any:
    """Turns NumPy's and JAX's numbers into Python's, and any mapping into a dict, at any depth."""
    if isinstance(value, type | np.dtype):
        return value
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        return value.tolist()
    if isinstance(value, Mapping) or (hasattr(value, "items") and hasattr(value, "keys")):
        return {in_plain_types(key): in_plain_types(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(in_plain_types(item) for item in value)
    return value


@functools.cache
def options_in(cls: type) -> Mapping[str, Option]:
    """Returns a class's options. A field that only changes a default keeps its base's text."""
    hints = typing.get_type_hints(cls)
    found = {}
    for field in dataclasses.fields(cls):
        versions = (getattr(base, "__dataclass_fields__", {}).get(field.name) for base in cls.mro())
        metadata = next(version.metadata for version in versions if version and version.metadata)
        hint = hints[field.name]
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        members = typing.get_args(hint) if is_union else (hint,)
        kinds = tuple(member for member in members if member is not type(None))
        found[field.name] = Option(field.name, kinds, field.default, **metadata)
    return found


@dataclasses.dataclass
class Declared:
    """This is the base of dataclasses whose fields `option` declares. It checks their values."""

    def __post_init__(self) -> None:
        for name, declared in options_in(typing.cast(Any, type(self))).items():
            setattr(self, name, declared.read(getattr(self, name)))


def takes(arguments: Callable[P, A]) -> Callable[[Callable[[A], R]], Callable[P, R]]:
    """Turns a function of one `Declared` object into a function of that class's fields."""
    declared = options_in(typing.cast(type, arguments))
    signature = inspect.signature(arguments)

    def decorate(function: Callable[[A], R]) -> Callable[P, R]:
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            for name in sorted(kwargs.keys() - declared.keys()):
                raise ShimError(
                    f"{name} is no argument of {function.__name__}.{did_you_mean(name, declared)} "
                    f"Its arguments are {', '.join(signature.parameters)}."
                )
            return function(arguments(*args, **kwargs))

        lines = (
            textwrap.fill(
                f"{name}: {declared[name].doc}",
                96,
                initial_indent="    ",
                subsequent_indent=" " * 8,
            )
            for name in signature.parameters
        )
        functools.update_wrapper(
            call, function, assigned=("__module__", "__name__", "__qualname__")
        )
        del call.__wrapped__  # type: ignore[attr-defined]  # Editors would show its one argument.
        call.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:\n" + "\n".join(lines)
        result = inspect.signature(function).return_annotation
        call.__signature__ = signature.replace(return_annotation=result)  # type: ignore[attr-defined]
        return call

    return decorate
