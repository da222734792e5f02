"""Draws the result against one tuned key."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .charts import count_along, draw_target, explain_mark, pen
from .pictures import COLUMN, shortened, wrapped
from .targets import Target
from .tuned_keys import Result, Search

_BEST: dict[str, Any] = {"marker": "*", "markersize": 10, "markeredgecolor": "white", "mew": 0.4}
_REACHED: dict[str, Any] = {"marker": "o", "markersize": 3.5}
_MISSED: dict[str, Any] = _REACHED | {"markerfacecolor": "white", "mew": 0.8}
_DIVERGED: dict[str, Any] = {"marker": "x", "markersize": 5}
_MARKS = {"missed": _MISSED, "reached": _REACHED, "diverged": _DIVERGED, "best point": _BEST}


def key_chart(searches: Mapping[int, Search], key: str, unit: str, target: Target) -> Figure:
    """`searches` are by rank. One panel shows how soon points arrive, and one how near."""
    results = [result for search in searches.values() for result in search.results]
    arrived = [result.to_target for result in results if math.isfinite(result.to_target)]
    count = bool(arrived) + (len(arrived) < len(results))
    figure = Figure((COLUMN, 1.5 + 0.8 * count), layout="constrained")
    panels = figure.subplots(count, sharex=True, squeeze=False)[:, 0]
    place = _lay_out(panels[-1], [result.point.get(key) for result in results])
    panels[-1].set_xlabel(wrapped(key, 40))

    def best_value(result: Result) -> float:
        return target.value + (-1 if target.higher_is_better else 1) * result.shortfall

    if arrived:
        panels[0].set_ylabel(f"{unit}\nto target")
        count_along(panels[0].yaxis)
        for rank, search in searches.items():
            _plot(panels[0], rank, search, key, place, lambda result: result.to_target)
    if len(arrived) < len(results):
        axes = panels[-1]
        axes.set_ylabel(f"best validation\n{shortened(target.metric, 22)}")
        values = np.array([best_value(result) for result in results])
        finite = values[np.isfinite(values)]
        draw_target(axes, target.value, finite)
        # Unlike a curve's first values, the points near the bulk all matter.
        if len(finite):
            reach = 6 * np.percentile(abs(finite - target.value), 75, method="lower")
            near = [target.value, *finite[abs(finite - target.value) <= reach]]
            if margin := np.ptp(near) / 10:
                axes.set_ylim(min(near) - margin, max(near) + margin)
        low, high = axes.set_ylim(axes.get_ylim())
        for rank, search in searches.items():
            _plot(axes, rank, search, key, place, lambda r: np.clip(best_value(r), low, high))
    for label, style in _MARKS.items():
        if any(
            label in map(_label, search.results, _firsts(search)) for search in searches.values()
        ):
            explain_mark(panels[0], label, **style)
    for axes in panels:
        axes.grid()
    figure.align_ylabels()
    return figure


def _firsts(search: Search) -> list[bool]:
    return [result is search.results[0] for result in search.results]


def _label(result: Result, is_best: bool) -> str:
    if math.isinf(result.shortfall):
        return "diverged"
    return "best point" if is_best else "reached" if math.isfinite(result.to_target) else "missed"


def _plot(
    axes: Axes,
    rank: int,
    search: Search,
    key: str,
    place: Callable[[object], float],
    height: Callable[[Result], float],
) -> None:
    x = np.array([place(result.point.get(key)) for result in search.results])
    y = np.array([height(result) for result in search.results])
    labels = np.array(list(map(_label, search.results, _firsts(search))))
    # A line through random points would show the other keys' noise. On a grid it joins the best.
    _, best = np.unique(x, return_index=True)
    if len(search.keys) == 1 or 2 * len(best) <= len(x):
        heights = np.where(labels == "diverged", np.nan, y)
        axes.plot(x[best], heights[best], **pen(rank), linewidth=0.8)
    for label, style in _MARKS.items():
        if (chosen := (labels == label) & np.isfinite(y)).any():
            axes.plot(x[chosen], y[chosen], **pen(rank, linestyle="none", **style), clip_on=False)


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
    low, high, positive = numbers[0], numbers[-1], numbers[numbers > 0]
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
    return isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 1e100


def _name(value: Any) -> str:
    if _is_plain(value):
        return f"{value:.6g}"
    if value is None:
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
