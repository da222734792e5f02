"""How much sooner than a baseline a submission reaches its targets, and how sure that is."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import stdtrit

from .logs import Trial
from .scoring import Scores

ALL_WORKLOADS = "geometric mean"
WITHIN_NOISE = "within noise"
_CONFIDENCE = 0.95


class Speedup(NamedTuple):
    ratio: float  # The baseline's median over the submission's.
    low: float  # The range of that ratio over the submission's studies, with 0 for a miss.
    high: float
    workloads: int  # How many it covers: those whose target both reached.
    interval: tuple[float, float] | None  # It takes two studies on each side.
    misses: int  # Studies of either side that the interval counts as sooner than they were.

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return "too few studies"
        low, high = self.interval
        return "faster" if low > 1 else "slower" if high < 1 else WITHIN_NOISE


class _Sample(NamedTuple):
    """Of the logarithms of one submission's times on one workload."""

    mean: float
    variance: float  # Of that mean.
    size: int
    misses: int


def speedups(scores: Scores, submission: str, baseline: str) -> dict[str, Speedup]:
    """By workload, and under `ALL_WORKLOADS`."""
    scores.require(baseline)
    shared = [
        workload
        for workload in scores.workloads
        if math.isfinite(scores.time(baseline, workload) + scores.time(submission, workload))
    ]
    groups = {workload: [workload] for workload in shared}
    if shared:
        groups[ALL_WORKLOADS] = shared
    return {name: _speedup(scores, submission, baseline, group) for name, group in groups.items()}


def _speedup(scores: Scores, submission: str, baseline: str, workloads: list[str]) -> Speedup:
    ratio, low, high = (
        math.prod(
            scores.time(baseline, w) / pick(scores.by_study(submission, w).values())
            for w in workloads
        )
        ** (1 / len(workloads))
        for pick in (statistics.median, max, min)
    )
    theirs, ours = (
        [_sample(list(scores.best[name, w].values()), scores.by) for w in workloads]
        for name in (baseline, submission)
    )
    interval = None if submission == baseline else _welch(theirs, ours)
    if interval:  # With many skewed studies the medians may lie outside it.
        interval = min(interval[0], ratio), max(interval[1], ratio)
    misses = sum(sample.misses for sample in theirs + ours)
    return Speedup(ratio, low, high, len(workloads), interval, misses)


def _sample(trials: Sequence[Trial], by: str) -> _Sample:
    times, gaps, ends = [], [], []
    for trial in trials:
        clock = [0.0, *(getattr(evaluation, by) for evaluation in trial.evaluations)]
        if (hit := trial.hit()) is None:
            ends.append(clock[-1])
        else:
            times.append(clock[hit + 1])
            gaps.append(1 - clock[hit] / clock[hit + 1])
    # A miss took longer than its run lasted. One that diverged early must not look quick.
    logarithms = [math.log(time) for time in times + [max(end, *times) for end in ends]]
    spread = statistics.variance(logarithms) if len(trials) > 1 else math.nan
    # Studies that meet the target at the same evaluation did not all cross it at that moment.
    rounding = statistics.fmean(gap**2 for gap in gaps) / 12
    variance = max(spread, rounding) / len(trials)
    return _Sample(statistics.fmean(logarithms), variance, len(trials), len(ends))


def _welch(theirs: list[_Sample], ours: list[_Sample]) -> tuple[float, float] | None:
    """Welch's t interval for the mean difference over these workloads, as a ratio."""
    samples = theirs + ours
    if any(sample.size < 2 for sample in samples):
        return None
    difference = sum(s.mean for s in theirs) - sum(s.mean for s in ours)
    margin = 0.0
    if variance := sum(s.variance for s in samples):
        freedom = variance**2 / sum(s.variance**2 / (s.size - 1) for s in samples)
        margin = stdtrit(freedom, (1 + _CONFIDENCE) / 2) * math.sqrt(variance)
    return math.exp((difference - margin) / len(ours)), math.exp((difference + margin) / len(ours))
