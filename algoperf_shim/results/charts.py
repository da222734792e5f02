"""Draws the performance profile, and curves with their bands."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from .bands import Band
from .pictures import COLUMN, PAGE, style_of, wrapped
from .scoring import TAUS

_LANE = 1.6 / 72  # Inches between the middles of two lines that are drawn side by side.


def line_style(rank: int, **style: Any) -> dict[str, Any]:
    """Returns matplotlib's style arguments for the submission of this rank."""
    colour, dash = style_of(rank)
    return {"color": colour, "linestyle": dash, "gid": f"rank{rank}"} | style


def add_legend_marker(axes: Axes, label: str, color: str = "#444444", **style: Any) -> None:
    """Adds a marker and its meaning to the legend of a saved chart."""
    axes.plot([], [], color=color, linestyle="none", label=label, **style)


def format_as_counts(axis: Axis) -> None:
    """Labels an axis of counts or seconds, with prefixes such as k from 1,000 upwards only."""
    large = ticker.EngFormatter(sep="")
    axis.set_major_formatter(lambda value, _: large(value) if value >= 1000 else f"{value:g}")


def log_ticks(decades: float) -> ticker.Locator:
    """Returns a tick locator that suits a logarithmic axis of so many decades."""
    if decades < 0.8:
        return ticker.MaxNLocator(5, steps=[1, 2, 5, 10])
    subs = (1, 2, 5) if decades < 1.7 else (1, 3) if decades < 3 else (1,)
    return ticker.LogLocator(subs=subs, numticks=7)


def draw_target(axes: Axes, target: float) -> None:
    """Draws a horizontal line at the target."""
    axes.axhline(target, color="black", linewidth=0.8, linestyle="dashdot", label="target")
    axes.ticklabel_format(axis="y", useOffset=False)


def profile_chart(profiles: Sequence[np.ndarray], workloads: int, by: str) -> Figure:
    """Draws the performance profiles. Lines that would coincide are drawn side by side."""
    counts = np.rint(np.array(profiles) * workloads)
    before = counts[:, :-1]
    after = counts[:, 1:]
    level = _offsets((counts[:, None] == counts).any(axis=-1))
    rise = _offsets(
        (np.minimum(after[:, None], after) > np.maximum(before[:, None], before)).any(axis=-1)
    )
    lanes = np.ptp(level) + 1
    height = float(np.clip(lanes * _LANE * (workloads + 1) / 0.65, 2.4, 6))
    gap = min(_LANE * (workloads + 1) / height, 0.65 / lanes)
    figure = Figure((PAGE, height + 0.5), layout="constrained")
    axes = figure.add_subplot()
    for rank in reversed(range(len(counts))):  # The leader is drawn last, on top.
        taus = TAUS.copy()
        taus[1:-1] += rise[rank] * min(_LANE * 3 / PAGE, 0.05 / (np.ptp(rise) + 1))
        fractions = (counts[rank] - level[rank] * gap) / workloads
        axes.plot(taus, fractions, drawstyle="steps-post", **line_style(rank))
    margin = (lanes * gap / 2 + 0.02 * workloads) / workloads
    axes.set(xlim=(1, 4), ylim=(-margin, 1 + margin), ylabel="fraction of workloads")
    ticks = range(workloads, -1, -(workloads // 20 + 1))
    axes.set_yticks([k / workloads for k in ticks], [f"{k}/{workloads}" for k in ticks])
    axes.set_xlabel(f"{by} to target, at most this multiple of the fastest submission's")
    axes.grid(axis="x" if lanes > 2 else "both")
    for count in range(workloads + 1) if lanes > 2 else ():  # All in one stripe are level.
        edges = (count + np.array([-0.5, 0.5]) * (lanes + 1) * gap) / workloads
        axes.axhspan(*edges, color="#f0f0f0", linewidth=0, zorder=0)
    return figure


def _offsets(meet: np.ndarray) -> np.ndarray:
    """Returns an offset for each line, centred on 0, such that lines that meet never share one."""
    lanes = np.zeros(len(meet))
    for line in range(len(meet)):
        lanes[line] = min(set(range(line + 1)) - set(lanes[:line][meet[line, :line]]))
    return lanes - lanes.max() / 2


class Panel(NamedTuple):
    """A panel holds the bands and the labels of one set of axes."""

    bands: Mapping[int, Band]  # By rank.
    x_label: str
    y_label: str
    target: float | None = None
    higher_is_better: bool = False


def curve_chart(panel: Panel) -> Figure:
    """Draws one panel, as wide as a column of a paper."""
    figure = Figure((COLUMN, 2.3), layout="constrained")
    _draw_curves(figure.add_subplot(), panel)
    return figure


def grid_chart(panels: Mapping[str, Panel]) -> Figure:
    """Draws a grid of panels, given by their titles, as wide as a page."""
    columns = 2 if len(panels) in (2, 4) else 3
    rows = math.ceil(len(panels) / columns)
    figure = Figure((PAGE, rows * (2.3 if columns == 2 else 1.9)), layout="constrained")
    for place, (title, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, title=wrapped(title, 26))
        _draw_curves(axes, panel)
    return figure


def _draw_curves(axes: Axes, panel: Panel) -> None:
    """Draws a panel's bands, on a logarithmic scale if they should fall and have no target."""
    bands = panel.bands
    axes.set(xlabel=panel.x_label, ylabel=wrapped(panel.y_label, 26))
    for rank in sorted(bands, reverse=True):
        band = bands[rank]
        (colour, _) = style_of(rank)
        if len(band.area[0]):
            shade = 0.22 if len(bands) < 6 else 0.1
            axes.fill_between(*band.area, color=colour, alpha=shade, linewidth=0, gid=f"rank{rank}")
        for tail in band.tails:
            axes.plot(*tail, **line_style(rank), linewidth=0.5, alpha=0.7)
        axes.plot(*band.median, **line_style(rank), marker="." if len(band.median[0]) == 1 else "")
    lines = [line for band in bands.values() for line in (band.median, *band.tails)]
    values = np.concatenate([[], *(y for _, y in lines)])
    every = np.concatenate([values, *(edge for band in bands.values() for edge in band.area[1:])])
    if panel.target is not None:
        draw_target(axes, panel.target)
        _look_near(axes, panel.target, values, every)
    elif len(values) and every.min() > 0 and not panel.higher_is_better:
        _look_at_the_bulk(axes, values, every)
    _mark_breaks(axes, bands, panel.higher_is_better)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
    format_as_counts(axes.xaxis)
    axes.grid()


def _look_near(axes: Axes, target: float, values: np.ndarray, every: np.ndarray) -> None:
    """Limits the y axis to values near the target, since the first ones would flatten the rest."""
    if len(values) and (reach := 3 * np.median(abs(values - target))):
        ends = min(every.min(), target), max(every.max(), target)
        low, high = np.clip(ends, target - reach, target + reach)
        axes.set_ylim(low - (high - low) / 15, high + (high - low) / 15)


def _look_at_the_bulk(axes: Axes, values: np.ndarray, every: np.ndarray) -> None:
    """Sets a logarithmic y axis around most values, and lets an explosion leave at the top."""
    low, bulk, top = np.log10([max(every.min(), 1e-100), np.percentile(values, 95), every.max()])
    high = max(low, min(top, bulk + (bulk - low) / 2))
    margin = (high - low) / 30 or 0.1
    axes.set(yscale="log", ylim=(10 ** (low - margin), 10 ** (high + margin)))
    axes.yaxis.set(major_locator=log_ticks(high - low), major_formatter="{x:g}")
    axes.minorticks_off()


def _mark_breaks(axes: Axes, bands: Mapping[int, Band], higher_is_better: bool) -> None:
    """Marks each divergence on the chart's worse edge, where it can't be read as a value."""
    low, high = axes.set_ylim(axes.get_ylim())
    for rank, band in bands.items():
        if band.breaks:
            x = np.array(band.breaks)[:, 0]
            style = line_style(rank, linestyle="none", marker="x", markersize=5)
            axes.plot(x, np.full(len(x), low if higher_is_better else high), clip_on=False, **style)
    if any(band.breaks for band in bands.values()):
        add_legend_marker(axes, "diverged", marker="x", markersize=5)
