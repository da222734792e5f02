"""Draws the final loss of several optimizers against a factor on one key."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .charts import explain_mark, pen
from .pictures import COLUMN, PAGE, wrapped


def factor_chart(rows: Sequence[Mapping[str, Any]], names: Sequence[str], key: str) -> Figure:
    """A panel for each workload. A bar is the 95% interval of the mean over the seeds."""
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    columns = min(len(workloads), 3)
    lines = math.ceil(len(workloads) / columns)
    figure = Figure((COLUMN if columns == 1 else PAGE, 2.3 * lines), layout="constrained")
    for place, workload in enumerate(workloads, 1):
        axes = figure.add_subplot(lines, columns, place, title=wrapped(workload, 26))
        here = sorted((r for r in rows if r["workload"] == workload), key=lambda r: r["factor"])
        factors = sorted({row["factor"] for row in here})
        for rank, name in enumerate(names):
            own = [
                [r[k] for k in ("factor", "loss", "low", "high")]
                for r in here
                if r["optimizer"] == name
            ]
            x, y, low, high = np.array(own, float).reshape(-1, 4).T
            x *= 1.04 ** (rank - (len(names) - 1) / 2)  # The bars stand side by side.
            lost = ~np.isfinite(y)
            axes.plot(x, np.where(lost, np.nan, y), marker=".", **pen(rank))
            axes.vlines(x, low, high, color=pen(rank)["color"], linewidth=0.8)
            at_top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(
                x[lost], np.ones(lost.sum()), **pen(rank, linestyle="none", marker="x"), **at_top
            )
            if lost.any():
                explain_mark(axes, "diverged", marker="x")
        axes.set(
            xscale="log", xlabel=wrapped(f"factor on {key}", 34), ylabel="final validation loss"
        )
        axes.set_xticks(factors, [f"{factor:g}" for factor in factors])
        axes.minorticks_off()
        axes.grid()
    return figure
