"""Declares hyperparameters, and turns the runner's values for them into checked settings."""

from __future__ import annotations

import dataclasses
import difflib
import logging
import math
import numbers
import operator
import re
import types
import typing
from collections.abc import Callable, Container, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeGuard, TypeVar

import numpy as np

if TYPE_CHECKING:
    from .settings import Settings
    from .workload import Hyperparameters

T = TypeVar("T")
S = TypeVar("S", bound="Settings")

_LOG = logging.getLogger(__name__)
_COMPLEMENT = "one_minus_"
_SYNONYMS = {"warmup_steps_fraction": "warmup_factor", "eps": "epsilon"}
_BOUNDS = {
    "above": operator.gt,
    "at_least": operator.ge,
    "below": operator.lt,
    "at_most": operator.le,
}


class HyperparameterError(ValueError):
    """A hyperparameter is unknown, of the wrong type, out of range or contradicted."""


def setting(
    default: T,
    doc: str,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    traced: bool | None = None,
    parse: Callable[[Any], object] | None = None,
    search: tuple[float, float] | bool | None = None,
) -> T:
    """Declares a field of a `Settings` class.

    Args:
        default: The value when none is given.
        doc: One line for `algoperf-shim list`.
        above: With `at_least`, `below` and `at_most`, the allowed range.
        traced: Whether the builder gets a traced float32 scalar, so that a new value needs no new
            compile. By default floats are traced and all else is static.
        parse: Replaces the checks by type. It returns a hashable value or raises `ValueError`.
        search: The range in which `algoperf-shim tune` starts to search, or True for one around
            the default. A value that must stay below 1 is searched by its distance from 1.
    """
    limits = zip(_BOUNDS, (above, at_least, below, at_most), strict=True)
    bounds = {name: limit for name, limit in limits if limit is not None}
    metadata = {"doc": doc, "bounds": bounds, "traced": traced, "parse": parse, "search": search}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Field:
    """All that is known of one hyperparameter."""

    name: str
    kind: Any
    optional: bool
    default: object
    doc: str
    bounds: Mapping[str, float]
    traced: bool
    parse: Callable[[Any], object] | None
    search: tuple[float, float] | bool | None = None

    @property
    def is_decay_rate(self) -> bool:
        """Whether it is a number such as β₁, whose distance from 1 is what matters."""
        start = min(self.search) if isinstance(self.search, tuple) else self.default
        is_high = not is_number(start) or start >= 0.5 or self.search is True
        return self.bounds.get("below") == 1 and is_high

    @property
    def choices(self) -> tuple[str, ...]:
        """The valid values, if it has a list of them."""
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()

    @property
    def allowed(self) -> str:
        """The valid values, in words."""
        if self.parse is not None:
            return "see meaning"
        if self.choices:
            text = "one of " + ", ".join(self.choices)
        else:
            nouns = {float: "a number", int: "a whole number", bool: "true or false", str: "text"}
            limits = [f"{name.replace('_', ' ')} {limit:g}" for name, limit in self.bounds.items()]
            text = f"{nouns.get(self.kind, 'a value')} {' and '.join(limits)}".strip()
        return text + (", or null" if self.optional else "")

    def read(self, value: object) -> object:
        """Returns `value` in this field's type, or raises `ValueError` with the rule it breaks."""
        if self.parse is not None:
            return self.parse(value)
        value = plain(value)
        if value is None and self.optional:
            return None
        if value is None and "none" in self.choices:  # A command line reads that word as null.
            return "none"
        if self.kind in (float, int):
            if is_number(value) and self._in_range(value):
                return self.kind(self._held_by_float32(value))
        elif self.kind is bool:
            if isinstance(value, numbers.Real) and value in (0, 1):
                return bool(value)
        elif self.choices:
            for choice in self.choices:
                if isinstance(value, str) and value.strip().lower() == choice.lower():
                    return choice
        elif isinstance(value, typing.get_origin(self.kind) or self.kind):
            return value
        quoted = isinstance(value, str) and self.kind in (float, int, bool)
        raise ValueError(f"it must be {self.allowed}" + (", without quotes" if quoted else ""))

    def _in_range(self, value: float) -> bool:
        if not abs(value) < math.inf or (self.kind is int and value != int(value)):
            return False
        return all(_BOUNDS[name](value, limit) for name, limit in self.bounds.items())

    def _held_by_float32(self, value: float) -> float:
        """The step sees float32, where 0.99999999 is 1. Devices flush the tiniest numbers to 0."""
        limits = np.finfo(np.float32)
        if abs(value) > float(limits.max):
            raise ValueError(f"float32 can't hold it. Use a size of at most {limits.max:.1e}")
        held = np.float32(value if abs(value) >= float(limits.tiny) else 0)
        if not all(_BOUNDS[name](held, np.float32(limit)) for name, limit in self.bounds.items()):
            nearest = np.nextafter(held, np.float32(np.sign(value - float(held)) * math.inf))
            raise ValueError(
                f"float32 can't hold it, and rounds it to {held:g}, but it must be {self.allowed}. "
                f"The nearest value that float32 holds is {nearest if held else limits.tiny!s}"
            )
        return value


def plain(value: Any) -> object:
    """Turns a NumPy or JAX scalar into a Python one."""
    is_scalar = not isinstance(value, (type, np.dtype)) and getattr(value, "shape", None) == ()
    return value.item() if is_scalar else value


def is_number(value: object) -> TypeGuard[float]:
    """Returns whether the value is a real number and not a boolean."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def fields_of(cls: type) -> Mapping[str, Field]:
    """Returns a class's fields. One that only changes a default keeps its base's bounds."""
    hints = typing.get_type_hints(cls)
    found = {}
    for field in dataclasses.fields(cls):
        versions = (getattr(base, "__dataclass_fields__", {}).get(field.name) for base in cls.mro())
        rules: Mapping[str, Any] = next((f.metadata for f in versions if f and f.metadata), {})
        hint = hints[field.name]
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        options = typing.get_args(hint) if is_union else (hint,)
        kind = next(option for option in options if option is not type(None))
        traced = rules.get("traced")
        found[field.name] = Field(
            name=field.name,
            kind=kind,
            optional=type(None) in options,
            default=field.default,
            doc=rules.get("doc", ""),
            bounds=rules.get("bounds", {}),
            traced=kind is float if traced is None else traced,
            parse=rules.get("parse"),
            search=rules.get("search"),
        )
    return found


def field_name(key: str, fields: Container[str] = ()) -> str:
    """Returns the field that a key sets, however it is spelled. A field's own name wins."""
    names = [key, re.sub(r"beta_(\d)$", r"beta\1", key)]
    is_known = key.startswith(_COMPLEMENT) and key.removeprefix(_COMPLEMENT) in fields
    if is_known or re.fullmatch(rf"{_COMPLEMENT}(beta\d|momentum)", names[1]):
        names += [name.removeprefix(_COMPLEMENT) for name in names]
    return next((name for name in names if name in fields), _SYNONYMS.get(key, names[-1]))


def same_setting(key: str, other: str, fields: Container[str] = ()) -> bool:
    """Returns whether two keys set the same thing, so that one should replace the other."""
    names = {field_name(key, fields), field_name(other, fields)}
    return len(names) == 1 or names == {"warmup_factor", "warmup_steps"}


def read_settings(cls: type[S], hyperparameters: Hyperparameters) -> S:
    """Checks a namedtuple, mapping, ConfigDict or `None` against `cls`, and fills in defaults."""
    settings = cls(**given_values(cls, hyperparameters))
    settings.check()
    return settings


def given_values(cls: type[Settings], hyperparameters: Hyperparameters) -> dict[str, Any]:
    """Returns the checked values by their fields' names."""
    fields = fields_of(cls)
    values: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    given = cls.SELF_TUNING if hyperparameters is None else as_mapping(hyperparameters)
    if given is None:
        raise HyperparameterError(
            "Hyperparameters must be a namedtuple, a mapping, a ConfigDict or None, "
            f"not {type(hyperparameters).__name__}."
        )
    for key, raw in given.items():
        name = field_name(str(key), fields)
        if name in cls.IGNORED and name not in fields:
            _LOG.warning("Hyperparameter %r has no effect: %s.", key, cls.IGNORED[name])
            continue
        if name not in fields:
            raise HyperparameterError(_unknown(str(key), fields))
        value = _read(fields[name], key, raw)
        if name in values and not _agree(values[name], value):
            raise HyperparameterError(
                f"{spelled[name]!r} and {key!r} contradict each other: they set {name} to "
                f"{values[name]} and to {value}. Keep one."
            )
        values[name], spelled[name] = value, key
    both_warmups = values.get("warmup_steps") is not None and "warmup_factor" in values
    if both_warmups and not isinstance(hyperparameters, cls):
        raise HyperparameterError(
            f"'warmup_steps' and {spelled['warmup_factor']!r} both set the warm-up. Keep one."
        )
    cls._check_given(values)
    return values


def as_mapping(source: object) -> Mapping[str, object] | None:
    """Returns the keys and values of a namedtuple, mapping, ConfigDict, dataclass or namespace."""
    if isinstance(source, type):
        return None
    if hasattr(source, "_asdict"):
        return source._asdict()
    if hasattr(source, "items"):
        return dict(source.items())
    if dataclasses.is_dataclass(source) or type(source).__name__.endswith("Namespace"):
        return vars(source)
    return None


def _read(field: Field, key: str, raw: object) -> object:
    raw = plain(raw)
    value, meaning = raw, ""
    if key.startswith(_COMPLEMENT) and not field.name.startswith(_COMPLEMENT) and is_number(raw):
        value, meaning = 1 - raw, f", which makes {field.name} {1 - raw}"
    try:
        return field.read(value)
    except ValueError as error:
        reason = str(error).removesuffix(".")
        raise HyperparameterError(
            f"Hyperparameter {key!r} is {raw!r}{meaning}: {reason}."
        ) from None


def _agree(first: object, second: object) -> bool:
    if is_number(first) and is_number(second):
        return math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-12)
    return first == second


def _unknown(key: str, fields: Mapping[str, Field]) -> str:
    complements = (_COMPLEMENT + name for name, field in fields.items() if field.is_decay_rate)
    spellings = [*fields, *_SYNONYMS, *complements]
    known = [spelling for spelling in spellings if field_name(spelling, fields) in fields]
    # Abbreviations are too short to resemble what they stand for.
    expanded = {"lr": "learning_rate", "wd": "weight_decay", "momentum": "beta1"}.get(key, key)
    (nearest,) = difflib.get_close_matches(expanded.lower(), known, n=1, cutoff=0)
    return (
        f"Unknown hyperparameter {key!r}. The nearest known key is {nearest!r}. "
        f"All keys: {', '.join(sorted(fields))}."
    )
