"""Means over seeds, and differences between them, with their 95% intervals."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .speedups import WITHIN_NOISE, margin_of

TOO_FEW_SEEDS = "too few seeds"


class Estimate(NamedTuple):
    """An estimate is a mean with its 95% interval, which is NaN without two finite values."""

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def verdict(self, higher_is_better: bool) -> str:
        """Returns what this difference from a baseline shows."""
        if math.isnan(self.low):
            return TOO_FEW_SEEDS
        if self.low <= 0 <= self.high:
            return WITHIN_NOISE
        return "better" if (self.mean > 0) == higher_is_better else "worse"


def deviation_of(values: Sequence[float]) -> float:
    """Returns the standard deviation, or NaN unless there are two or more values, all finite."""
    is_known = len(values) > 1 and all(map(math.isfinite, values))
    return statistics.stdev(values) if is_known else math.nan


def mean_of(values: Sequence[float], least_variance: float = 0.0) -> Estimate:
    """Returns the mean with its t interval, for a variance of at least `least_variance`."""
    if not values:
        return Estimate()
    return _estimate(sum(values) / len(values), [values], least_variance)


def are_paired(ours: Mapping[object, object], theirs: Mapping[object, object]) -> bool:
    """Returns whether one side ran all of the other's seeds, which are the keys."""
    return ours.keys() <= theirs.keys() or theirs.keys() <= ours.keys()


def difference_of(
    ours: Mapping[object, float], theirs: Mapping[object, float], resolution: float = 0.0
) -> Estimate:
    """Returns our mean minus theirs, with the paired t interval if it can be, and else Welch's.

    Args:
        ours: A value for each seed.
        theirs: The baseline's.
        resolution: The step in which the values move, such as 1/n for an accuracy on n examples.
            Seeds that tie there still have the variance of that rounding.
    """
    if not (ours and theirs):
        return Estimate()
    rounding = resolution**2 / 12
    if are_paired(ours, theirs):
        differences = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
        return mean_of(differences, least_variance=2 * rounding)
    our_values = list(ours.values())
    their_values = list(theirs.values())
    difference = mean_of(our_values).mean - mean_of(their_values).mean
    return _estimate(difference, [our_values, their_values], least_variance=rounding)


def _estimate(mean: float, samples: Sequence[Sequence[float]], least_variance: float) -> Estimate:
    """Adds Welch's interval to `mean`, a sum or difference of independent samples' means."""
    parts = []
    for values in samples:
        if math.isnan(deviation := deviation_of(values)):
            return Estimate(mean)
        parts.append((max(deviation**2, least_variance) / len(values), len(values) - 1))
    margin = float(margin_of(parts))
    return Estimate(mean, low=mean - margin, high=mean + margin)
