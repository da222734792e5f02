"""Builds a search space from a user's file, or from ranges around a submission's defaults."""

import itertools
import math
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import numpy as np

from submissions.core import Settings
from submissions.core.hyperparameters import Field, field_name, fields_of, is_number, same_setting

from .. import spec
from ..errors import ShimError
from ..runner.plan.loading import LoadedSubmission
from ..runner.plan.run_configs import resolved_for
from ..runner.plan.search_space import (
    MOST_VALUES,
    Choice,
    Configuration,
    Range,
    SearchSpace,
    overridden,
    read_search_space,
)

# Its name in a configuration. No hyperparameter's name has a space, so it can't clash.
BATCH_SIZE = "batch size"
MOST_TRIALS = 10_000

_USUAL = ("learning_rate", "weight_decay", "warmup_factor")
_BASELINE_RANGES = {
    "learning_rate": (1e-3, 1e-1),
    "one_minus_beta1": (0.02, 0.4),
    "one_minus_beta2": (0.002, 0.2),
    "weight_decay": (1e-3, 0.5),
    "warmup_factor": (0.02, 0.3),
}
_MARGIN = 0.99  # It keeps a rounded value off a bound that is not allowed itself.


Axis = Range | Choice


def space_of(
    content: list[Configuration] | dict[str, Axis],
    overrides: Configuration,
    batch_sizes: Sequence[int],
    grid: bool,
    budget: int,
    own: Container[str] = (),
) -> SearchSpace:
    """Returns the search space for `content`, with the overrides and batch sizes applied.

    A space of discrete choices becomes a grid if `grid` is set, or if the budget of trials covers
    every combination.
    """
    sizes = {BATCH_SIZE: batch_sizes} if batch_sizes else {}
    if isinstance(content, list):
        _check_count(len(content) * max(len(batch_sizes), 1), len(content[0]))
        configurations = (
            overridden(p, overrides, own) | size for p in content for size in _combined(sizes)
        )
        return SearchSpace(_distinct(list(configurations)))
    axes = overridden(
        content, {hparam: Choice([value]) for hparam, value in overrides.items()}, own
    )
    axes |= {hparam: Choice(list(values)) for hparam, values in sizes.items()}
    choices = {hparam: axis.values for hparam, axis in axes.items() if isinstance(axis, Choice)}
    if ranged := [hparam for hparam in axes if hparam not in choices]:
        if grid:
            raise ShimError(
                f"--grid needs feasible_points for every hyperparameter, and {ranged[0]} has a "
                "range. List its values in a --tuning_search_space."
            )
    elif (count := math.prod(map(len, choices.values()))) <= budget or grid:
        _check_count(count, len(axes))
        return SearchSpace(_distinct(_combined(choices)))
    _check_count(budget, len(axes))
    return SearchSpace(axes)


def _combined(choices: Mapping[str, Sequence[object]]) -> list[Configuration]:
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def _distinct(configurations: list[Configuration]) -> list[Configuration]:
    return list(
        {identity(configuration): configuration for configuration in configurations}.values()
    )


def identity(configuration: Configuration) -> str:
    """Returns a text that is equal for equal configurations, whatever their order."""
    return repr(sorted(configuration.items()))


def _check_count(trials: int, num_hparams: int) -> None:
    if trials > MOST_TRIALS or trials * num_hparams > MOST_VALUES:
        count = f"{trials:,}" if trials < 10**12 else "over a trillion"
        raise ShimError(
            f"The search has {count} configurations of {num_hparams:,} hyperparameters; the limits "
            f"are {MOST_TRIALS:,} configurations and {MOST_VALUES:,} values. List fewer, or sample "
            "them without --grid."
        )


def from_file(path: Path, left_out: Sequence[str] = ()) -> list[Configuration] | dict[str, Axis]:
    """Reads a user's search space, without the hyperparameters in `left_out`.

    The ranges are sorted by name, so that their order in the file does not change the search.
    """

    def axis(rule: Axis) -> Axis:
        return Choice([rule.low]) if isinstance(rule, Range) and rule.low == rule.high else rule

    content = read_search_space(path).content
    if isinstance(content, list):
        return [
            {k: v for k, v in configuration.items() if k not in left_out}
            for configuration in content
        ]
    return {
        hparam: axis(rule) for hparam, rule in sorted(content.items()) if hparam not in left_out
    }


def around_defaults(
    submission: LoadedSubmission,
    workload: spec.Workload,
    total_steps: int,
    start: Configuration | None = None,
) -> dict[str, Axis]:
    """Returns search ranges around a submission's defaults.

    They cover the learning rate, the weight decay, the warm-up, and each hyperparameter that
    declares `search=`.
    """
    settings = submission.check(start or {}, "The tuned configuration")
    assert settings is not None
    fields = fields_of(type(settings))
    defaults = vars(resolved_for(settings, workload, total_steps))
    own = sorted(name for name, field in fields.items() if field.search and name not in _USUAL)
    axes: dict[str, Axis] = {}
    for name in (_USUAL[0], *own, *_USUAL[1:]):
        field, value = fields[name], defaults[name]
        hparam = f"one_minus_{name}" if field.is_decay_rate else name
        ends = field.search
        if ends is False or not (isinstance(ends, tuple) or is_number(value)):
            continue
        floor, ceiling = _allowed(field)
        if field.is_decay_rate:
            value = 1 - (value or 0)
            ends = (1 - ends[0], 1 - ends[1]) if isinstance(ends, tuple) else ends
            floor, ceiling = max((1 - ceiling) / _MARGIN, 1e-6), min((1 - floor) * _MARGIN, _MARGIN)
        else:
            floor, ceiling = floor / _MARGIN, ceiling * _MARGIN
            ceiling = min(ceiling, 0.9) if name == "warmup_factor" else ceiling
        low, high = sorted(ends) if isinstance(ends, tuple) else _range_for(hparam, value)
        low, high = (float(f"{end:.3g}") for end in (max(low, floor), min(high, ceiling)))
        if low < high and field.kind is int:
            values = np.geomspace(max(low, 1), high, 8).round().astype(int)
            axes[hparam] = Choice(np.unique(values).tolist())
        elif low < high and (low > 0 or isinstance(ends, tuple)):
            axes[hparam] = Range(low, high, low > 0, floor if low > 0 else low, ceiling)
    if defaults["warmup_steps"] is not None:
        axes = {
            hparam: axis
            for hparam, axis in axes.items()
            if not same_setting(hparam, "warmup_steps")
        }
    return axes


def not_searched(submission: LoadedSubmission, space: SearchSpace) -> list[str]:
    """Returns the algorithm's numeric hyperparameters that the search does not vary."""
    if submission.definition is None:
        return []
    listed = space.listed or [{}]
    varied = space.varied or [k for k in listed[0] if any(p[k] != listed[0][k] for p in listed)]
    fields = fields_of(submission.definition.settings)
    names = {field_name(hparam, fields) for hparam in varied} | (
        fields_of(Settings).keys() - set(_USUAL)
    )
    return [name for name, f in fields.items() if f.kind in (float, int) and name not in names]


def _range_for(hparam: str, default: float) -> tuple[float, float]:
    """Returns the baseline's range, or one around the default if that lies outside it."""
    low, high = _BASELINE_RANGES.get(hparam, (0, 0))
    if high and (low < default < high or not default or hparam == "warmup_factor"):
        return low, high
    if hparam == "learning_rate":
        return default / 3, default * 30  # Short runs do best with higher learning rates.
    if hparam == "weight_decay":
        return default / 30, default * 6
    return default / 3, min(6 * default, max(0.5, default))


def _allowed(field: Field) -> tuple[float, float]:
    bounds = field.bounds
    lowest = bounds.get("at_least", bounds.get("above", 0))
    return max(lowest, 0), bounds.get("at_most", bounds.get("below", math.inf))
