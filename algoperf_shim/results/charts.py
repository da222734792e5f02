"""The report's charts, as SVG."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .scoring import TAUS

# By the submission's rank, the x and y of its curve.
Curves = Mapping[int, tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]]

_COLOURS = ("#1f77b4", "#d95f02", "#1b9e77", "#d62728", "#7570b3", "#8c564b", "#e7298a", "#a6a000")
_DASHES = ("solid", "dashed", "dotted")
_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "text.parse_math": False,  # A dollar sign in a name is not mathematics.
}


def style_of(rank: int) -> tuple[str, str]:
    """A colour and a dash pattern, by names that matplotlib and CSS both know."""
    turn, colour = divmod(rank, len(_COLOURS))
    return _COLOURS[colour], _DASHES[turn % len(_DASHES)]


def _axes(curves: Curves, size: tuple[float, float], **options: Any) -> Axes:
    axes = Figure(size, layout="constrained").add_subplot()
    for rank in sorted(curves, reverse=True):  # The leader is drawn last, on top.
        colour, dash = style_of(rank)
        axes.plot(
            *curves[rank], color=colour, linestyle=dash, linewidth=1.3, gid=f"rank{rank}", **options
        )
    axes.grid(color="#e6e6e6", linewidth=0.6)
    return axes


def _figure(axes: Axes) -> Figure:
    return axes.figure.figure  # The first may be a subfigure, as far as its type says.


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    _figure(axes).savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    svg = text.getvalue()
    # A page holds many charts: an id may stand only once, and global styles are the page's.
    svg = re.sub(r'<g id="(rank\d+)"', r'<g class="curve \1"', svg[svg.index("<svg") :])
    return re.sub(r'(?<=<g) id="[^"]*"|<style.*?</style>', "", svg, flags=re.DOTALL)


def _profile_axes(profiles: Sequence[np.ndarray], by: str) -> Axes:
    axes = _axes(
        {rank: (TAUS, p) for rank, p in enumerate(profiles)}, (8, 3.6), drawstyle="steps-post"
    )
    axes.set(xlim=(1, 4), ylim=(-0.02, 1.02), ylabel="share of workloads")
    axes.set_xlabel(f"{by} to target, at most this multiple of the fastest submission's")
    return axes


@matplotlib.rc_context(_STYLE)
def profile_chart(profiles: Sequence[np.ndarray], by: str) -> str:
    return _svg(_profile_axes(profiles, by))


@matplotlib.rc_context(_STYLE)
def save_profile(path: Path, profiles: Mapping[str, np.ndarray], by: str) -> None:
    """With a legend of its own, for use outside the report."""
    axes = _profile_axes(list(profiles.values()), by)
    axes.figure.legend(axes.lines[::-1], list(profiles), loc="outside right center", frameon=False)
    _figure(axes).savefig(path, dpi=120)


@matplotlib.rc_context(_STYLE)
def curve_chart(curves: Curves, x_label: str, y_label: str, target: float | None = None) -> str:
    """With a target, the view is of its neighbourhood; without, the scale is logarithmic."""
    axes = _axes(curves, (4.2, 2.8))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    values = np.concatenate([[], *(y for _, y in curves.values())])
    values = values[np.isfinite(values)]
    if target is not None:
        axes.axhline(target, color="black", linewidth=1, linestyle="dashdot")
        if len(values) and (reach := 2.5 * np.median(abs(values - target))):
            low, high = np.clip(
                (min(values.min(), target), max(values.max(), target)),
                target - reach,
                target + reach,
            )
            axes.set_ylim(low - reach / 20, high + reach / 20)
    elif (values > 0).any():
        axes.set_yscale("log", nonpositive="mask")
        # The first steps' values would flatten all the rest.
        low, high = np.percentile(values[values > 0], (0, 95)) * (0.98, 1.02)
        axes.set_ylim(low, high)
        ticks = ticker.MaxNLocator(5) if high < 10 * low else ticker.LogLocator()
        axes.yaxis.set(
            major_locator=ticks, major_formatter="{x:g}", minor_locator=ticker.NullLocator()
        )
    return _svg(axes)
