"""Authoring: how the runner's `hyperparameters` argument becomes typed settings."""

import dataclasses
import difflib
import logging
import math
import re
from collections.abc import Container, Mapping
from typing import Any, TypeVar

from .fields import Field, HyperparameterError, fields_of, is_number, plain
from .settings import Settings
from .workload import Hyperparameters

S = TypeVar("S", bound=Settings)

_LOG = logging.getLogger(__name__)
_COMPLEMENT = "one_minus_"
_SYNONYMS = {"warmup_steps_fraction": "warmup_factor", "eps": "epsilon"}


def field_name(key: str, fields: Container[str] = ()) -> str:
    """The field that a key sets, whichever way it is spelled. A field's own name always wins."""
    names = [key, re.sub(r"beta_(\d)$", r"beta\1", key)]
    is_known = key.startswith(_COMPLEMENT) and key.removeprefix(_COMPLEMENT) in fields
    if is_known or re.fullmatch(rf"{_COMPLEMENT}(beta\d|momentum)", names[1]):
        names += [name.removeprefix(_COMPLEMENT) for name in names]
    return next((name for name in names if name in fields), _SYNONYMS.get(key, names[-1]))


def same_setting(key: str, other: str, fields: Container[str] = ()) -> bool:
    """Whether two keys say the same thing, so that one of them should replace the other."""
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
    if both_warmups and not isinstance(hyperparameters, Settings):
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


def is_self_tuning(hyperparameters: Hyperparameters) -> bool:
    """The official runner passes `None`. The shim marks values that a user lays over that."""
    return hyperparameters is None or getattr(type(hyperparameters), "SELF_TUNED", False)


def _read(field: Field, key: str, raw: object) -> object:
    raw = plain(raw)
    value, meaning = raw, ""
    if key.startswith(_COMPLEMENT) and not field.name.startswith(_COMPLEMENT) and is_number(raw):
        value, meaning = 1 - raw, f", which makes {field.name} {1 - raw}"
    try:
        return field.read(value)
    except ValueError as error:
        raise HyperparameterError(f"Hyperparameter {key!r} is {raw!r}{meaning}: {error}.") from None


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
