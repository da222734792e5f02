"""Draws the final loss of several optimizers against a factor on one hyperparameter."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .charts import add_legend_marker, line_style
from .marks import TUNED_ON_OTHER_CODE, legend_label
from .pictures import COLUMN, PAGE, wrapped

Rows = Sequence[Mapping[str, Any]]

_HOLLOW: dict[str, Any] = {"marker": "o", "markersize": 4, "markerfacecolor": "white", "mew": 0.8}


def factor_chart(rows: Rows, names: Sequence[str], hparam: str) -> Figure:
    """Draws a panel for each workload, with bars for the 95% intervals over the seeds."""
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    columns = 2 if len(workloads) == 4 else min(len(workloads), 3)
    lines = math.ceil(len(workloads) / columns)
    figure = Figure((COLUMN if columns == 1 else PAGE, 2.3 * lines), layout="constrained")
    characters = 22 if columns == 3 else 30  # As many as fit across a panel.
    for place, workload in enumerate(workloads):
        axes = figure.add_subplot(lines, columns, place + 1, title=wrapped(workload, characters))
        axes.set(xscale="log", xlabel=wrapped(f"factor on {hparam}", characters + 2))
        if place % columns == 0:
            axes.set_ylabel("final validation loss")
        here = sorted((r for r in rows if r["workload"] == workload), key=lambda r: r["factor"])
        for rank, name in enumerate(names):
            shift = 1.04 ** (rank - (len(names) - 1) / 2)  # The bars stand side by side.
            _draw(axes, [row for row in here if row["optimizer"] == name], rank=rank, shift=shift)
        _mark_factors(axes, sorted({row["factor"] for row in here}), characters)
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.grid()
    return figure


def factor_legend(rows: Rows, names: Sequence[str]) -> list[str]:
    """Returns each optimizer's name, with the marks that any of its rows has."""
    incomplete = {row["optimizer"] for row in rows if row["incomplete"]}
    other_code = {row["optimizer"] for row in rows if TUNED_ON_OTHER_CODE in row["note"]}
    return [
        legend_label(
            name, is_incomplete=name in incomplete, is_tuned_on_other_code=name in other_code
        )
        for name in names
    ]


def _draw(axes: Axes, rows: Rows, rank: int, shift: float) -> None:
    def column(name: str) -> np.ndarray:
        return np.array([row[name] for row in rows], float)

    factors = column("factor") * shift
    losses = column("loss")
    diverged = np.isinf(losses)
    axes.plot(factors, np.where(diverged, np.nan, losses), marker=".", **line_style(rank))
    axes.vlines(
        factors, column("low"), column("high"), color=line_style(rank)["color"], linewidth=0.8
    )
    if (cut := (column("schedule_cut") > 0) & ~diverged).any():
        axes.plot(factors[cut], losses[cut], **line_style(rank, linestyle="none", **_HOLLOW))
        add_legend_marker(axes, "ended before its schedule", **_HOLLOW)
    # An empty line that is not clipped reaches the figure's corner, and so collapses the layout.
    if diverged.any():
        crosses = line_style(rank, linestyle="none", marker="x", clip_on=False)
        top = np.ones(diverged.sum())
        axes.plot(factors[diverged], top, transform=axes.get_xaxis_transform(), **crosses)
        add_legend_marker(axes, "diverged", marker="x")


def _mark_factors(axes: Axes, factors: Sequence[float], characters: int) -> None:
    """Puts a tick at every factor, and a label wherever that does not touch the one before."""
    margin = max((factors[-1] / factors[0]) ** 0.06, 1.2)
    low, high = factors[0] / margin, factors[-1] * margin
    labels = []
    free_from = -math.inf
    for factor in factors:
        label = f"{factor:.3g}"
        middle = characters * math.log(factor / low) / math.log(high / low)
        fits = middle - len(label) / 2 >= free_from
        labels.append(label if fits else "")
        if fits:
            free_from = middle + len(label) / 2 + 0.25
    axes.set_xticks(factors, labels)
    axes.set_xlim(low, high)
    axes.minorticks_off()
