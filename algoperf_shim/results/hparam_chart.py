"""Draws the result against one tuned hyperparameter."""

import json
import math
import operator
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from .bands import Line
from .charts import add_legend_marker, draw_target, format_as_counts, line_style
from .pictures import COLUMN, shortened, wrapped
from .targets import Target
from .tuned_hparams import Result, Search

_BEST: dict[str, Any] = {"marker": "*", "markersize": 10, "markeredgecolor": "white", "mew": 0.4}
_REACHED: dict[str, Any] = {"marker": "o", "markersize": 3.5}
_MISSED: dict[str, Any] = _REACHED | {"markerfacecolor": "white", "mew": 0.8}
_DIVERGED: dict[str, Any] = {"marker": "x", "markersize": 5}
_PRUNED: dict[str, Any] = _MISSED | {"marker": "v"}
_MARKS = {
    "stopped early": _PRUNED,
    "missed": _MISSED,
    "reached": _REACHED,
    "finished": _REACHED,  # On a workload without a target.
    "diverged": _DIVERGED,
    "best configuration": _BEST,
}


def hparam_chart(searches: Mapping[int, Search], hparam: str, unit: str, target: Target) -> Figure:
    """Draws how soon the configurations reach the target, and how near the misses come.

    `searches` maps each submission's rank to its search.
    """
    results = [result for search in searches.values() for result in search.results]
    misses = [result for result in results if math.isinf(result.to_target)]
    count = (len(misses) < len(results)) + bool(misses)
    figure = Figure((COLUMN, 1.5 + 0.8 * count), layout="constrained")
    panels = figure.subplots(count, sharex=True, squeeze=False)[:, 0]
    place = _lay_out(panels[-1], [result.configuration.get(hparam) for result in results])
    panels[-1].set_xlabel(wrapped(hparam, 40))

    def plot(axes: Axes, height: Callable[[Result], float], merit: str) -> None:
        for turn, (rank, search) in enumerate(sorted(searches.items())):
            ordered = sorted(search.results, key=operator.attrgetter(merit))
            x = np.array([place(result.configuration.get(hparam)) for result in ordered])
            y = np.array([height(result) for result in ordered])
            # A line through random configurations would show the other hyperparameters' noise.
            on_grid = len(search.hparam_names) == 1 or 2 * len(set(x)) <= len(x)
            aside = (turn - (len(searches) - 1) / 2) * min(3, 12 / len(searches)) * on_grid
            kinds = [_label(search, result, target) for result in ordered]
            _plot(axes, rank, (x, y), kinds, on_grid, aside)
        axes.margins(0.07)
        axes.grid()

    if len(misses) < len(results):
        panels[0].set_ylabel(f"{unit}\nto target")
        format_as_counts(panels[0].yaxis)
        plot(panels[0], lambda result: result.to_target, "to_target")
    if misses:
        axes = panels[-1]
        axes.set_ylabel(f"best validation\n{shortened(target.metric, 16)}")
        if target.is_set:
            draw_target(axes, target.value)
        view = _view(results, misses, target)
        axes.set_ylim(sorted(map(target.value_at, view)))
        plot(axes, lambda result: target.value_at(np.clip(result.shortfall, *view)), "shortfall")
    labels = {_label(search, r, target) for search in searches.values() for r in search.results}
    for label in filter(labels.__contains__, _MARKS):
        add_legend_marker(panels[0], label, **_MARKS[label])
    figure.align_ylabels()
    return figure


def _view(
    results: Sequence[Result], misses: Sequence[Result], target: Target
) -> tuple[float, float]:
    """Returns the range of shortfalls to show, which leaves out misses far beyond the rest."""
    short = [result.shortfall for result in misses if math.isfinite(result.shortfall)]
    # Without a target, the best result takes its place.
    start = 0 if target.is_set else min(short, default=0)
    behind = [shortfall - start for shortfall in short if shortfall > start]
    reach = start + 10 * statistics.median_low(behind or [0])
    near = [start, *(result.shortfall for result in results if result.shortfall <= reach)]
    margin = (max(near) - min(near)) / 8 or abs(target.value_at(start)) / 100 or 1
    return min(near) - margin, max(near) + margin


def _label(search: Search, result: Result, target: Target) -> str:
    if math.isinf(result.shortfall):
        return "diverged"
    if result is search.results[0]:
        return "best configuration"
    if math.isfinite(result.to_target):
        return "reached"
    if result.pruned:
        return "stopped early"
    return "missed" if target.is_set else "finished"


def _plot(
    axes: Axes, rank: int, points: Line, labels: Sequence[str], joined: bool, aside: float
) -> None:
    """Plots one search's marks, and with `joined` a line through the best at each value.

    `points` are ordered best first. `aside` shifts them horizontally, in typographic points.
    """
    x, y = points
    kinds = np.array(labels)
    axes.update_datalim(np.column_stack(points)[np.isfinite(y)])
    moved = axes.transData + ScaledTranslation(aside / 72, 0, axes.figure.dpi_scale_trans)
    if joined:
        _, best = np.unique(x, return_index=True)
        heights = np.where(kinds == "diverged", np.nan, y)
        axes.plot(x[best], heights[best], **line_style(rank), linewidth=0.8, transform=moved)
    for label, style in _MARKS.items():
        if (chosen := (kinds == label) & np.isfinite(y)).any():
            marks = line_style(rank, linestyle="none", clip_on=False, transform=moved, **style)
            axes.plot(x[chosen], y[chosen], **marks)


def _lay_out(axes: Axes, values: Sequence[Any]) -> Callable[[Any], float]:
    """Chooses the scale, and returns what finds a value's place on it."""
    if not all(map(_is_plain, values)):
        ordered = sorted(values, key=lambda v: (0, v, "") if _is_plain(v) else (1, 0, _name(v)))
        places = {name: i for i, name in enumerate(dict.fromkeys(map(_name, ordered)))}
        names = [shortened(name, 16) for name in places]
        turn: Any = {"rotation": 40, "ha": "right"} if len("  ".join(names)) > 36 else {}
        stride = len(names) // 12 + 1
        axes.set_xticks(range(0, len(names), stride), names[::stride], **turn)
        axes.set_xlim(-0.5, len(names) - 0.5)
        return lambda value: places[_name(value)]
    numbers = np.unique(np.array(values, float))
    low = numbers[0]
    high = numbers[-1]
    positive = numbers[numbers > 0]
    ticks: Any = None
    if low >= 0.5 and high < 1 and 1 - low >= 8 * (1 - high):  # A momentum.
        axes.set_xscale("logit")
        ticks = [0.5, *(1 - 10.0**-n for n in range(1, 10))]
    elif low >= 0 and len(positive) and high >= 8 * positive[0]:
        if low > 0:
            axes.set_xscale("log")
            ticks = ticker.LogLocator(subs=(1, 3) if high < 100 * low else (1,), numticks=6)
        else:
            axes.set_xscale("symlog", linthresh=10 ** math.floor(math.log10(positive[0])))
            axes.locator_params("x", numticks=5)
    else:
        ticks = ticker.MaxNLocator(4)
    if len(numbers) <= 6 and all(float(f"{number:.3g}") == number for number in numbers):
        gaps = np.diff(axes.xaxis.get_transform().transform(numbers))
        ticks = list(numbers) if gaps.min() > gaps.sum() / 7 else ticks
    if ticks is not None:
        axes.xaxis.set_major_locator(
            ticker.FixedLocator(ticks) if isinstance(ticks, list) else ticks
        )
    axes.xaxis.set(major_formatter="{x:.9g}", minor_locator=ticker.NullLocator())
    return float


def _is_plain(value: Any) -> bool:
    """Returns whether a value is a number that an axis can show."""
    return type(value) in (int, float) and (value == 0 or 1e-50 < abs(value) < 1e50)


def _name(value: Any) -> str:
    if _is_plain(value):
        return f"{value:.6g}"
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
