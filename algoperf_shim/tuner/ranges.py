"""What a search may vary, and how far: a user's search space, or ranges around the defaults."""

import dataclasses
import itertools
import math
import re
import sys
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from submissions.core.fields import Field, fields_of, is_number
from submissions.core.hyperparameters import same_setting

from ..errors import ShimError
from ..runner.loading import LoadedSubmission
from ..runner.search_space import MOST_VALUES, Choice, Point, Range, overridden, read_search_space

BATCH_SIZE = "batch size"  # As a key of a point. No hyperparameter has a space in its name.
MOST_TRIALS = 10_000

_DECAY_RATE = re.compile(r"beta\d|momentum")
_BASELINE_RANGES = {
    "learning_rate": (1e-3, 1e-1),
    "one_minus_beta1": (0.02, 0.4),
    "one_minus_beta2": (0.002, 0.2),
    "weight_decay": (1e-3, 0.5),
    "warmup_factor": (0.02, 0.3),
}
_MARGIN = 0.99  # It keeps a rounded value off a bound that is not allowed itself.


@dataclasses.dataclass(frozen=True)
class Interval:
    """A search starts between `low` and `high`, and may go on to `floor` and `ceiling`."""

    low: float
    high: float
    log: bool = True
    floor: float = 0.0
    ceiling: float = math.inf

    def at(self, u: float) -> float:
        if self.log:
            return self.rounded(math.exp((1 - u) * math.log(self.low) + u * math.log(self.high)))
        return self.rounded((1 - u) * self.low + u * self.high)

    def rounded(self, value: float) -> float:
        """To the three or so digits that tell it from its neighbours, and into the limits."""
        scale = min(value, self.high - self.low) if self.log else self.high / 10 - self.low / 10
        digits = 2 - math.floor(math.log10(scale)) if scale > 0 else sys.float_info.max_10_exp
        return min(max(round(value, digits), self.floor), self.ceiling)


Axis = Interval | Choice


@dataclasses.dataclass(frozen=True)
class Space:
    axes: dict[str, Axis] = dataclasses.field(default_factory=dict)
    listed: list[Point] | None = None  # If set, each of these is tried once.

    @property
    def varied(self) -> list[str]:
        return [k for k, a in self.axes.items() if isinstance(a, Interval) or len(a.values) > 1]

    def at(self, unit: Sequence[float]) -> Point:
        """Takes a coordinate for each varied key. Those outside 0 to 1 extend an interval."""
        point, places = {}, dict(zip(self.varied, unit, strict=True))
        for key, axis in self.axes.items():
            u = float(places.get(key, 0))
            point[key] = axis.at(u if isinstance(axis, Interval) else min(max(u, 0), 1 - 1e-9))
        return point


def space_of(
    content: list[Point] | dict[str, Axis],
    overrides: Point,
    batch_sizes: Sequence[int],
    grid: bool,
    budget: int,
    own: Container[str] = (),
) -> Space:
    """A space with no more combinations than the budget has trials is a grid too."""
    sizes = {BATCH_SIZE: batch_sizes} if batch_sizes else {}
    if isinstance(content, list):
        _check_count(len(content) * max(len(batch_sizes), 1), len(content[0]))
        points = (
            overridden(p, overrides, own) | size for p in content for size in _combined(sizes)
        )
        return Space(listed=_distinct(list(points)))
    axes = overridden(content, {key: Choice([value]) for key, value in overrides.items()}, own)
    axes |= {key: Choice(list(values)) for key, values in sizes.items()}
    choices = {key: axis.values for key, axis in axes.items() if isinstance(axis, Choice)}
    if ranged := [key for key in axes if key not in choices]:
        if grid:
            raise ShimError(
                f"--grid needs feasible_points for every key, and {ranged[0]} has a range. List "
                "its values in a --tuning_search_space."
            )
    elif (count := math.prod(map(len, choices.values()))) <= budget or grid:
        _check_count(count, len(axes))
        return Space(listed=_distinct(_combined(choices)))
    _check_count(budget, len(axes))
    return Space(axes)


def _combined(choices: Mapping[str, Sequence[object]]) -> list[Point]:
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def _distinct(points: list[Point]) -> list[Point]:
    return list({identity(point): point for point in points}.values())


def identity(point: Point) -> str:
    return repr(sorted(point.items()))


def _check_count(trials: int, keys: int) -> None:
    if trials > MOST_TRIALS or trials * keys > MOST_VALUES:
        count = f"{trials:,}" if trials < 10**12 else "over a trillion"
        raise ShimError(
            f"The search has {count} points of {keys:,} keys; the limits are {MOST_TRIALS:,} "
            f"points and {MOST_VALUES:,} values. List fewer, or sample them without --grid."
        )


def from_file(path: Path, left_out: Sequence[str] = ()) -> list[Point] | dict[str, Axis]:
    """The search never leaves a user's ranges."""

    def axis(rule: Choice | Range) -> Axis:
        if isinstance(rule, Choice):
            return rule
        if rule.low == rule.high:
            return Choice([rule.low])
        return Interval(rule.low, rule.high, rule.log, rule.low, rule.high)

    content = read_search_space(path).content
    if isinstance(content, list):
        return [{k: v for k, v in point.items() if k not in left_out} for point in content]
    return {key: axis(rule) for key, rule in content.items() if key not in left_out}


def around_defaults(submission: LoadedSubmission, horizon: int) -> dict[str, Axis]:
    """The keys that the baseline was tuned in, with the ranges to start from."""
    assert submission.definition is not None
    fields = fields_of(cls := submission.definition.settings)
    defaults = vars(cls().for_horizon(horizon))
    betas = sorted(filter(_DECAY_RATE.fullmatch, fields))
    axes: dict[str, Axis] = {}
    for name in ("learning_rate", *betas, "weight_decay", "warmup_factor"):
        key, value = f"one_minus_{name}" if name in betas else name, defaults[name]
        if fields[name].kind is not float or not is_number(value):
            continue
        floor, ceiling = _allowed(fields[name])
        if name in betas:
            value = 1 - value
            floor, ceiling = max((1 - ceiling) / _MARGIN, 1e-6), min((1 - floor) * _MARGIN, _MARGIN)
        else:
            floor, ceiling = floor / _MARGIN, ceiling * _MARGIN
            ceiling = min(ceiling, 0.9) if name == "warmup_factor" else ceiling
        low, high = _range_for(key, value)
        low, high = (float(f"{end:.3g}") for end in (max(low, floor), min(high, ceiling)))
        if 0 < low < high:
            axes[key] = Interval(low, high, True, floor, ceiling)
    if defaults["warmup_steps"] is not None:
        axes = {key: axis for key, axis in axes.items() if not same_setting(key, "warmup_steps")}
    return axes


def _range_for(key: str, default: float) -> tuple[float, float]:
    """The baseline's own range, unless the default shows that the key has another scale."""
    low, high = _BASELINE_RANGES.get(key, (0, 0))
    if high and (low < default < high or not default or key == "warmup_factor"):
        return low, high
    if key == "learning_rate":
        return default / 3, default * 30  # Short runs want higher rates.
    if key == "weight_decay":
        return default / 30, default * 6
    return default / 3, min(6 * default, max(0.5, default))


def _allowed(field: Field) -> tuple[float, float]:
    bounds = field.bounds
    lowest = bounds.get("at_least", bounds.get("above", 0))
    return max(lowest, 0), bounds.get("at_most", bounds.get("below", math.inf))
