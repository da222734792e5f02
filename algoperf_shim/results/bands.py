"""Summarises the curves of several seeds, which are logged at different steps and end apart."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Line = tuple[np.ndarray, np.ndarray]

_BAND_POINTS = 120
_LARGEST = 1e100  # Differences and scaling to pixels must not overflow.


class Curve(NamedTuple):
    """A curve holds the values that one run logged."""

    x: Sequence[float]
    y: Sequence[float]
    reached: bool  # Its run met the target, and may have stopped for that reason.


class Band(NamedTuple):
    """A band holds the median of several curves and their range."""

    median: Line
    area: tuple[np.ndarray, np.ndarray, np.ndarray]  # x, then the lowest and highest curve.
    tails: list[Line]  # What single curves do after the median's end.
    breaks: list[tuple[float, float]]  # Where a curve diverged, and its last value or NaN.


def band_of(curves: Sequence[Curve], higher_is_better: bool = False) -> Band:
    """Returns the median and the range of several curves. The median lasts while half do.

    To leave out a curve once it has ended would favour the survivors. So one that stopped at its
    target keeps its last value, and any other counts as the worst.
    """
    lines = []
    breaks = []
    for curve in curves:
        order = np.argsort(curve.x, kind="stable")
        x = np.array(curve.x, float)[order]
        y = np.array(curve.y, float)[order]
        kept = np.flatnonzero(np.isfinite(y))
        lines.append((x[kept], np.clip(y[kept], -_LARGEST, _LARGEST)))
        if len(y) and not np.isfinite(y[-1]):
            breaks.append((x[kept[-1] + 1], lines[-1][1][-1]) if len(kept) else (x[0], np.nan))
    grid = np.unique(np.concatenate([[], *(x for x, _ in lines)]))
    if len(grid):
        starts, ends = (sorted(x[i] for x, _ in lines if len(x)) for i in (0, -1))
        grid = grid[(starts[len(starts) // 2] <= grid) & (grid <= ends[len(ends) // 2])]
    values = np.full((len(curves), len(grid)), np.nan)
    for row, curve, (x, y) in zip(values, curves, lines, strict=True):
        if len(x):
            # Runs that use up one budget end moments apart, and should not bend the median there.
            grace = np.median(np.diff(x)) / 2 if len(x) > 1 else 0
            lasts = curve.reached | (grid <= x[-1] + grace)
            row[lasts] = np.interp(grid[lasts], x, y)
    median = np.median(np.nan_to_num(values, nan=-np.inf if higher_is_better else np.inf), axis=0)
    drawn = np.isfinite(median)
    grid = grid[drawn]
    values = values[:, drawn]
    end = grid[-1] if len(grid) else -np.inf
    tails = [
        (x[start:], y[start:])
        for x, y in lines
        if len(x) and x[-1] > end
        for start in [max(0, np.count_nonzero(x <= end) - 1)]
    ]
    return Band((grid, median[drawn]), _area(grid, values), tails, breaks)


def _area(grid: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the range of the curves. A long log keeps each stretch's extremes, to show spikes."""
    low = np.fmin.reduce(values)
    high = np.fmax.reduce(values)
    if len(values) < 2:
        return grid[:0], low[:0], high[:0]
    if len(grid) <= _BAND_POINTS:
        return grid, low, high
    starts = np.unique(np.searchsorted(grid, np.linspace(grid[0], grid[-1], _BAND_POINTS)))
    return grid[starts], np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)
