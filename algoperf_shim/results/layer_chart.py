"""Draws one quantity of every parameter over time, with the steps that were skipped."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .charts import add_legend_marker, format_as_counts, log_ticks
from .pictures import PAGE, shortened
from .step_logs import QUANTITIES, Fault, Layers

_COLUMNS, _LABELS = 300, 64  # At most.
_ROW = 0.105  # Inches.
_RED, _GREY = "#e4002b", "#c8c8c8"
_FAULTS = {"gradient": "X", "update": "D"}


def layer_chart(layers: Layers, quantity: str, faults: Sequence[Fault]) -> Figure:
    """Draws a heat map of one quantity by parameter and step, and marks the skipped steps."""
    paths = list(dict.fromkeys([*layers.paths, *(fault.path for fault in faults)]))
    height = 0.9 + max(1.1, _ROW * min(len(paths), _LABELS))
    figure = Figure((PAGE, height), layout="constrained")
    axes = figure.add_subplot(xlabel="steps")
    edges, values = _thinned(layers.steps, layers.values[quantity])
    rows = np.arange(len(layers.paths) + 1) - 0.5
    logged = ~np.ma.getmaskarray(values)
    data = values.filled(0)
    plain = logged & np.isfinite(data) & (data > 0)
    data[plain] = np.clip(data[plain], 1e-50, 1e50)  # The colour bar overflows on a wider range.
    if plain.any():
        # One explosion must not take the whole range of colours.
        low, high = 10 ** np.percentile(np.log10(data[plain]), (1, 97))
        scale = colors.LogNorm(low / 1.2, high * 1.2)
        shown = np.ma.array(np.where(plain, data, 1), mask=~plain)
        mesh = axes.pcolormesh(edges, rows, shown, norm=scale, cmap="viridis", rasterized=True)
        ticks = log_ticks(np.log10(high) - np.log10(low))
        bar = figure.colorbar(
            mesh, extend="both", ticks=ticks, format="{x:g}", aspect=8 * height, pad=0.02
        )
        bar.minorticks_off()
        bar.set_label(QUANTITIES[quantity])
    else:
        axes.set_ylabel(QUANTITIES[quantity])
        axes.yaxis.set_label_position("right")
    for label, colour, cells in (
        ("zero", _GREY, logged & (data <= 0)),
        ("not finite", _RED, logged & ~np.isfinite(data)),
    ):
        if cells.any():
            flat = np.ma.array(cells * 1.0, mask=~cells)
            shade = colors.ListedColormap([colour])
            axes.pcolormesh(edges, rows, flat, cmap=shade, rasterized=True)
            add_legend_marker(axes, label, marker="s", color=colour)
    _mark_faults(axes, paths, faults)
    steps = [edges[0], edges[-1], *(fault.step for fault in faults)]
    axes.set(xlim=(min(steps), max(steps)), ylim=(len(paths) - 0.5, -0.5))
    format_as_counts(axes.xaxis)
    _label_rows(axes, paths, faults)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=4)
    return figure


def _thinned(steps: np.ndarray, values: np.ma.MaskedArray) -> tuple[np.ndarray, np.ma.MaskedArray]:
    """Returns the cells' edges and values. A cell of several steps shows their largest value."""
    half = np.median(np.diff(steps)) / 2 if len(steps) > 1 else 0.5
    edges = np.concatenate([[steps[0] - half], (steps[1:] + steps[:-1]) / 2, [steps[-1] + half]])
    starts = np.arange(len(steps))
    if len(steps) > _COLUMNS:
        starts = np.unique(np.searchsorted(steps, np.linspace(steps[0], steps[-1], _COLUMNS)))[:-1]
    largest = np.maximum.reduceat(values.filled(0), starts, axis=1)  # A NaN wins.
    blank = np.logical_and.reduceat(np.ma.getmaskarray(values), starts, axis=1)
    return edges[[*starts, -1]], np.ma.array(largest, mask=blank)


def _mark_faults(axes: Axes, paths: list[str], faults: Sequence[Fault]) -> None:
    span = max((fault.step for fault in faults), default=0) or 1
    for kind, marker in _FAULTS.items():
        # Of faults that would lie on top of one another, the first is drawn.
        apart = {(f.path, 60 * f.step // span): f for f in reversed(faults) if f.kind == kind}
        if apart:
            axes.plot(
                [fault.step for fault in apart.values()],
                [paths.index(fault.path) for fault in apart.values()],
                linestyle="none",
                marker=marker,
                markersize=6.5 if marker == "X" else 4.5,
                markerfacecolor="white",
                markeredgecolor="black",
                markeredgewidth=0.7,
                clip_on=False,
                label=f"step skipped for this {kind}",
            )


def _label_rows(axes: Axes, paths: list[str], faults: Sequence[Fault]) -> None:
    """Labels as many rows as fit, starting with those of the faults."""
    faulty = list(dict.fromkeys(paths.index(fault.path) for fault in faults))
    stride = -(-len(paths) // _LABELS)
    rows = list[int]()
    for row in [*faulty, *range(len(paths))]:
        if all(abs(row - other) >= stride for other in rows):
            rows.append(row)
    axes.set_yticks(rows, [shortened(paths[row], 46) for row in rows], fontsize=6)
    for row, label in zip(rows, axes.get_yticklabels(), strict=True):
        if row in faulty:
            label.set(color=_RED, fontweight="bold")
