"""Reads the runner's `hyperparameters` argument into typed settings."""

import dataclasses
import difflib
import logging
import math
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from .fields import Field, HyperparameterError, fields_of, is_number, plain
from .settings import Settings

S = TypeVar("S", bound=Settings)

_LOG = logging.getLogger(__name__)
_COMPLEMENT = "one_minus_"
_SYNONYMS = {"warmup_steps_fraction": "warmup_factor", "eps": "epsilon"}


def field_name(key: str) -> str:
    """The field that a key sets, whichever way it is spelled."""
    name = re.sub(r"beta_(\d)$", r"beta\1", key)
    if re.fullmatch(rf"{_COMPLEMENT}(beta\d|momentum)", name):
        name = name.removeprefix(_COMPLEMENT)
    return _SYNONYMS.get(name, name)


def same_setting(key: str, other: str) -> bool:
    """Whether two keys say the same thing, so that one of them should replace the other."""
    names = {field_name(key), field_name(other)}
    return len(names) == 1 or names == {"warmup_factor", "warmup_steps"}


def read_settings(cls: type[S], hyperparameters: Any) -> S:
    """Checks a namedtuple, mapping, ConfigDict or `None` against `cls`, and fills in defaults."""
    fields = fields_of(cls)
    values: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    given = cls.SELF_TUNING if hyperparameters is None else _as_dict(hyperparameters)
    for key, raw in given.items():
        name = field_name(str(key))
        if name in cls.IGNORED:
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
    settings = cls(**values)
    settings.check()
    return settings


def _as_dict(source: Any) -> dict[Any, Any]:
    if hasattr(source, "_asdict"):
        return source._asdict()
    if hasattr(source, "items"):
        return dict(source.items())
    if dataclasses.is_dataclass(source) or type(source).__name__.endswith("Namespace"):
        return vars(source)
    raise HyperparameterError(
        "Hyperparameters must be a namedtuple, a mapping, a ConfigDict or None, "
        f"not {type(source).__name__}."
    )


def _read(field: Field, key: str, raw: Any) -> Any:
    raw = plain(raw)
    complement = key.startswith(_COMPLEMENT) and key != field.name and is_number(raw)
    try:
        return field.read(1 - raw if complement else raw)
    except ValueError as error:
        meaning = f", which makes {field.name} {1 - raw}" if complement else ""
        raise HyperparameterError(f"Hyperparameter {key!r} is {raw!r}{meaning}: {error}.") from None


def _agree(first: Any, second: Any) -> bool:
    if is_number(first) and is_number(second):
        return math.isclose(first, second, rel_tol=1e-9, abs_tol=1e-12)
    return first == second


def _unknown(key: str, fields: Mapping[str, Field]) -> str:
    spellings = [*fields, *_SYNONYMS, *(_COMPLEMENT + name for name in fields)]
    known = [spelling for spelling in spellings if field_name(spelling) in fields]
    # Abbreviations are too short to resemble what they stand for.
    expanded = {"lr": "learning_rate", "wd": "weight_decay", "momentum": "beta1"}.get(key, key)
    (nearest,) = difflib.get_close_matches(expanded.lower(), known, n=1, cutoff=0)
    return (
        f"Unknown hyperparameter {key!r}. The nearest known key is {nearest!r}. "
        f"All keys: {', '.join(sorted(fields))}."
    )
