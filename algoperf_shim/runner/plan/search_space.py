"""Turns a search-space file into the hyperparameters of each trial."""

import collections
import dataclasses
import keyword
import logging
import math
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from submissions.core.hyperparameters import is_number, same_setting

from ...errors import ShimError, did_you_mean
from .json_file import read_user_json

Configuration = dict[str, Any]

_LOG = logging.getLogger(__name__)
MOST_VALUES = 1_000_000  # The most hyperparameter values, over all sampled configurations.
_RANGE = ("min", "max", "scaling")
_WORDS = (*_RANGE, "feasible_points")
_FORMS = '{"min": 0.1, "max": 1, "scaling": "log"} or {"feasible_points": [0.1, 1]}'


@dataclasses.dataclass(frozen=True)
class Choice:
    """A choice is an axis of a search space with a list of values."""

    values: list[object]

    def at(self, u: float) -> object:
        """Returns the value at a position `u` in [0, 1)."""
        return self.values[int(u * len(self.values))]

    def as_json(self) -> dict[str, object]:
        """Returns the axis in the official JSON format."""
        return {"feasible_points": self.values}


@dataclasses.dataclass(frozen=True)
class Range:
    """A range is a continuous axis of a search space.

    `tune` starts between `low` and `high`, and may go on as far as `floor` and `ceiling`.
    """

    low: float
    high: float
    log: bool = True
    floor: float = 0.0
    ceiling: float = math.inf

    def at(self, u: float) -> float:
        """Returns the value at a position `u`, where 0 is `low` and 1 is `high`."""
        low, high = (math.log(self.low), math.log(self.high)) if self.log else (self.low, self.high)
        value = (1 - u) * low + u * high
        return min(max(math.exp(value) if self.log else value, self.floor), self.ceiling)

    def rounded(self, value: float) -> float:
        """Rounds a value to about three significant digits, within the floor and the ceiling."""
        scale = min(value, self.high - self.low) if self.log else self.high / 10 - self.low / 10
        digits = 2 - math.floor(math.log10(scale)) if scale > 0 else sys.float_info.max_10_exp
        return min(max(round(value, digits), self.floor), self.ceiling)

    def as_json(self) -> dict[str, object]:
        """Returns the axis in the official JSON format."""
        return {"min": self.low, "max": self.high, "scaling": "log" if self.log else "linear"}


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """A search space is a list of configurations, or an axis for each hyperparameter."""

    content: list[Configuration] | dict[str, Choice | Range]
    quirks: Sequence[str] = ()  # What the official runner would misread, each with its fix.

    @property
    def listed(self) -> list[Configuration] | None:
        """Returns the list of configurations, or `None` if the space has axes."""
        return self.content if isinstance(self.content, list) else None

    @property
    def axes(self) -> dict[str, Choice | Range]:
        """Returns each hyperparameter's axis, or an empty dict if the space is a list."""
        return {} if isinstance(self.content, list) else self.content

    @property
    def varied(self) -> list[str]:
        """Returns the hyperparameters whose axis has more than one value."""
        return [k for k, a in self.axes.items() if isinstance(a, Range) or len(a.values) > 1]

    def at(self, unit: Sequence[float]) -> Configuration:
        """Returns the rounded configuration at a position, given for each varied axis.

        A coordinate outside [0, 1] extends a range as far as its floor or its ceiling.
        """
        configuration = dict[str, Any]()
        places = dict(zip(self.varied, unit, strict=True))
        for hparam, axis in self.axes.items():
            u = float(places.get(hparam, 0))
            configuration[hparam] = (
                axis.rounded(axis.at(u))
                if isinstance(axis, Range)
                else axis.at(min(max(u, 0), 1 - 1e-9))
            )
        return configuration

    def configurations(self, count: int, seed: int) -> list[Configuration]:
        """Returns up to `count` configurations. A larger count adds to those of a smaller one."""
        if isinstance(self.content, list):
            return self.content[:count]
        return _sample(self.content, count, seed)

    def official_form(self, overrides: Configuration, own: Container[str] = ()) -> object:
        """Returns the space with its overrides, as JSON that the official runner can read."""
        if isinstance(self.content, list):
            return [overridden(configuration, overrides, own) for configuration in self.content]
        fixed = {hparam: Choice([value]) for hparam, value in overrides.items()}
        return {
            hparam: rule.as_json() for hparam, rule in overridden(self.content, fixed, own).items()
        }


def read_search_space(path: Path) -> SearchSpace:
    """Reads and checks a search-space file, noting what the official runner would misread."""
    space = read_user_json(path)
    quirks = list[str]()

    def note(what: str, fix: str) -> None:
        quirks.append(f"{path} {what}. The official runner would not read that right: {fix}.")

    if isinstance(space, list):
        return SearchSpace(_listed(path, space), quirks)
    if not isinstance(space, dict):
        raise ShimError(f"{path} must hold a list of configurations, or an object of ranges.")
    check_hparam_names(space, str(path))
    if not any(_is_dimension(value) for value in space.values()):
        note("is a single configuration", "put it in [ ]")
        return SearchSpace([space], quirks)
    return SearchSpace({k: _dimension(path, k, rule, note) for k, rule in space.items()}, quirks)


def load_configurations(path: Path, count: int, seed: int) -> list[Configuration]:
    """Returns up to `count` configurations from a search-space file, and warns of its quirks."""
    space = read_search_space(path)
    for quirk in space.quirks:
        _LOG.warning("%s", quirk)
    return space.configurations(count, seed)


def overridden(
    configuration: Configuration, overrides: Mapping[str, object], own: Container[str] = ()
) -> Configuration:
    """Returns a configuration with the overrides applied.

    An override replaces its hyperparameter under any spelling, so `beta1` displaces
    `one_minus_beta1`. `own` holds the submission's declared names, which are never taken for
    spellings of one another.
    """
    kept = {
        k: v
        for k, v in configuration.items()
        if not any(same_setting(k, o, own) for o in overrides)
    }
    return {**kept, **overrides}


def as_namedtuple(
    configuration: Configuration | None, self_tuning: bool = False
) -> tuple[object, ...] | None:
    """Returns the form in which the official runner passes hyperparameters.

    That runner passes `None` when self-tuning. Values that a user lays over that are marked, so
    that the plugin still plans for self-tuning's longer budget.
    """
    if configuration is None:
        return None
    fields = collections.namedtuple("Hyperparameters", configuration)  # type: ignore[misc]
    return type("Hyperparameters", (fields,), {"SELF_TUNED": self_tuning})(**configuration)


def check_hparam_names(configuration: Mapping[str, object], source: str) -> None:
    """Refuses names that can't be the fields of a named tuple, as the official runner needs."""
    for hparam in configuration:
        if not hparam.isidentifier() or keyword.iskeyword(hparam) or hparam.startswith("_"):
            raise ShimError(
                f"{source}: {hparam!r} can't name a hyperparameter. Use letters, digits and "
                "underscores, begin with a letter, and avoid Python's keywords."
            )


def _listed(path: Path, configurations: list[Configuration]) -> list[Configuration]:
    if not configurations:
        raise ShimError(
            f'{path}: the list is empty. Add a configuration: [{{"learning_rate": 0.001}}].'
        )
    for number, configuration in enumerate(configurations, 1):
        source = f"{path}, configuration {number}"
        if not isinstance(configuration, dict):
            raise ShimError(f'{source} must be an object, such as {{"learning_rate": 0.001}}.')
        check_hparam_names(configuration, source)
        if odd := sorted(configuration.keys() ^ configurations[0].keys()):
            raise ShimError(
                f"{source} and configuration 1 differ in {', '.join(map(repr, odd))}. "
                "Give every configuration the same keys, as the official runner requires."
            )
        if ranged := [hparam for hparam, value in configuration.items() if _is_dimension(value)]:
            raise ShimError(
                f"{source}, key {ranged[0]!r}: a configuration takes one value. To sample, "
                "remove the [ ] around the object."
            )
    return configurations


def _is_dimension(value: object) -> bool:
    """Tells a range, even a misspelled one, from a value that is itself a mapping."""
    if not isinstance(value, dict):
        return False
    return not value or any(hparam in _WORDS or did_you_mean(hparam, _WORDS) for hparam in value)


def _dimension(
    path: Path, hparam: str, rule: Any, note: Callable[[str, str], None]
) -> Choice | Range:
    def refuse(problem: str) -> NoReturn:
        raise ShimError(f"{path}, key {hparam!r}: {problem}")

    if isinstance(rule, list):
        refuse('a bare list is ambiguous. Write {"feasible_points": [...]} to choose from it.')
    if not _is_dimension(rule):
        note(f"gives {hparam!r} a bare value", 'write {"feasible_points": [value]}')
        return Choice([rule])
    for word in rule:
        if word not in _WORDS:
            refuse(f"{word!r} is not known.{did_you_mean(word, _WORDS)} Write {_FORMS}.")
    if "feasible_points" in rule:
        values = rule["feasible_points"]
        if len(rule) > 1:
            refuse("it has both feasible_points and a range. Keep one.")
        if values == []:
            refuse("feasible_points is empty. List at least one value.")
        if not isinstance(values, list):
            note(f"gives {hparam!r} a bare feasible_points", "put the value in [ ]")
        return Choice(values if isinstance(values, list) else [values])
    if missing := [word for word in _RANGE if word not in rule]:
        refuse(f"{', '.join(missing)} missing. Write {_FORMS}.")
    low = rule["min"]
    high = rule["max"]
    scaling = str(rule["scaling"]).strip().lower()
    if not all(is_number(end) and abs(end) <= sys.float_info.max for end in (low, high)):
        refuse(f"min and max must be numbers, without quotes, not {low!r} and {high!r}.")
    if scaling not in ("log", "linear"):
        refuse(f'scaling is {rule["scaling"]!r}. Write "log" or "linear".')
    if low > high:
        refuse(f"min ({low}) is above max ({high}). Swap them.")
    if scaling == "log" and low <= 0:
        refuse(f'log scaling needs a min above 0, not {low}. Raise it, or use "linear".')
    if scaling == "log" and rule["scaling"] != "log":
        note(f"spells the scaling of {hparam!r} {rule['scaling']!r}", 'write "log"')
    return Range(float(low), float(high), scaling == "log", float(low), float(high))


def _sample(dimensions: dict[str, Choice | Range], count: int, seed: int) -> list[Configuration]:
    if count * len(dimensions) > MOST_VALUES:
        raise ShimError(
            f"{count:,} trials of the search space's {len(dimensions):,} hyperparameters are over "
            f"the limit of {MOST_VALUES:,} values. Run fewer trials, or move the fixed "
            "hyperparameters into the submission."
        )
    from scipy.stats import qmc

    # Fixed hyperparameters, and the order of the others, have no effect on the samples.
    varying = sorted(SearchSpace(dimensions).varied)
    if len(varying) > 100:
        raise ShimError(
            f"The search space varies {len(varying)} hyperparameters; the limit is 100."
        )
    rows = qmc.Halton(max(len(varying), 1), scramble=True, rng=seed).random(count).tolist()
    units = (dict(zip(varying, row, strict=False)) for row in rows)
    return [
        {hparam: d.at(unit.get(hparam, 0.0)) for hparam, d in dimensions.items()} for unit in units
    ]
