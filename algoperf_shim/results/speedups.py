"""How much sooner than a baseline a submission reaches its targets, and how sure that is."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from scipy.special import stdtrit

from .logs import Trial
from .scoring import Scores

ALL_WORKLOADS = "geometric mean"
WITHIN_NOISE = "within noise"
MISSES = "misses a target"
_CONFIDENCE = 0.95


class Speedup(NamedTuple):
    """A speed-up says how many times sooner than the baseline a submission meets its targets."""

    ratio: float  # The baseline's median over the submission's.
    low: float  # The range of that ratio over the submission's studies, with 0 for a miss.
    high: float
    workloads: int  # How many it covers: those whose target the baseline reached.
    interval: tuple[float, float] | None  # It takes two studies on each side.
    misses: int  # The submission's studies that the interval counts as sooner than they were.
    baseline_misses: int  # The same of the baseline.
    unit: str  # What is counted up to the target: "seconds", "steps" or "examples".
    missed_targets: int = 0  # Those that the baseline reached, and the submission did not.

    @property
    def compares(self) -> str:
        """Returns what the speed-up compares, such as "steps to target"."""
        return f"{self.unit} to target"

    @property
    def verdict(self) -> str:
        """Returns in a few words what the interval shows."""
        if not self.ratio:
            return MISSES
        if self.interval is None:
            return "too few studies"
        low, high = self.interval
        return "faster" if low > 1 else "slower" if high < 1 else WITHIN_NOISE


class _Sample(NamedTuple):
    """A sample holds statistics of the logarithms of one submission's times on one workload."""

    mean: float
    variance: float  # Of that mean.
    size: int
    to_target: list[float]  # The times themselves, with infinity for a miss.
    by_seed: dict[int | None, float]
    rounding: float  # The variance of one logarithm that the gaps between evaluations account for.


def speedups(scores: Scores, submission: str, baseline: str) -> dict[str, Speedup]:
    """Returns a submission's speed-up on each workload, and their mean as `ALL_WORKLOADS`.

    The mean is 0 if the submission misses a target that the baseline reaches.
    """
    scores.require(baseline)
    shared = [
        workload
        for workload in scores.workloads
        if math.isfinite(scores.time(baseline, workload) + scores.time(submission, workload))
    ]
    groups = {workload: [workload] for workload in shared}
    if shared:
        groups[ALL_WORKLOADS] = shared
    found = {name: _speedup(scores, submission, baseline, group) for name, group in groups.items()}
    reached = [w for w in scores.workloads if math.isfinite(scores.time(baseline, w))]
    if len(shared) < len(reached):
        found[ALL_WORKLOADS] = Speedup(
            ratio=0,
            low=0,
            high=0,
            workloads=len(reached),
            interval=None,
            misses=_misses(scores, submission, reached),
            baseline_misses=_misses(scores, baseline, reached),
            unit=scores.unit,
            missed_targets=len(reached) - len(shared),
        )
    return found


def counts_examples(scores: Scores, submission: str, baseline: str, workload: str) -> bool:
    """Returns whether to count examples in place of steps, as recorded batch sizes differ."""
    sizes = {
        trial.facts.get("batch_size")
        for name in (submission, baseline)
        for trial in scores.best.get((name, workload), {}).values()
    }
    return scores.by == "steps" and len(sizes) > 1 and None not in sizes


def _misses(scores: Scores, name: str, workloads: list[str]) -> int:
    return sum(math.isinf(time) for w in workloads for time in scores.by_study(name, w).values())


def _speedup(scores: Scores, submission: str, baseline: str, workloads: list[str]) -> Speedup:
    in_examples = [w for w in workloads if counts_examples(scores, submission, baseline, w)]

    def sample(name: str, workload: str) -> _Sample:
        trials = list(scores.best[name, workload].values())
        return _sample(trials, by=scores.by, in_examples=workload in in_examples)

    theirs = [sample(baseline, workload) for workload in workloads]
    ours = [sample(submission, workload) for workload in workloads]

    def ratio_to(pick: Callable[[list[float]], float]) -> float:
        pairs = zip(theirs, ours, strict=True)
        ratios = [statistics.median(a.to_target) / pick(b.to_target) for a, b in pairs]
        return math.prod(ratios) ** (1 / len(ratios))

    ratio = ratio_to(statistics.median)
    interval = None if submission == baseline else _interval(theirs, ours)
    if interval:  # With many skewed studies the medians may lie outside it.
        interval = min(interval[0], ratio), max(interval[1], ratio)
    return Speedup(
        ratio=ratio,
        low=ratio_to(max),
        high=ratio_to(min),
        workloads=len(workloads),
        interval=interval,
        misses=_misses(scores, submission, workloads),
        baseline_misses=_misses(scores, baseline, workloads),
        unit="examples" if in_examples else scores.unit,
    )


def _sample(trials: Sequence[Trial], by: str, in_examples: bool) -> _Sample:
    times = {}
    gaps = []
    ends = {}
    for index, trial in enumerate(trials):
        scale = trial.batch_size if in_examples else 1
        clock = [0.0, *(scale * getattr(evaluation, by) for evaluation in trial.evaluations)]
        if (hit := trial.hit()) is None:
            ends[index] = clock[-1]
        else:
            times[index] = clock[hit + 1]
            gaps.append(1 - clock[hit] / clock[hit + 1])
    # A miss took longer than its run lasted. One that diverged early must not look quick.
    counted = times | {index: max(end, *times.values()) for index, end in ends.items()}
    logarithms = [math.log(counted[index]) for index in range(len(trials))]
    spread = statistics.variance(logarithms) if len(trials) > 1 else math.nan
    # Studies that meet the target at the same evaluation did not all cross it at that moment.
    rounding = statistics.fmean(gap**2 for gap in gaps) / 12
    variance = max(spread, rounding) / len(trials)
    return _Sample(
        mean=statistics.fmean(logarithms),
        variance=variance,
        size=len(trials),
        to_target=[times.get(index, math.inf) for index in range(len(trials))],
        by_seed=dict(zip((trial.seed for trial in trials), logarithms, strict=True)),
        rounding=rounding,
    )


def margin_of(parts: Sequence[tuple[float, int]]) -> float:
    """Returns half the t interval of a sum of means, given as (variance, degrees of freedom)."""
    if not (variance := sum(own for own, _ in parts)):
        return 0.0
    freedom = variance**2 / sum(own**2 / degrees for own, degrees in parts)
    return stdtrit(freedom, (1 + _CONFIDENCE) / 2) * math.sqrt(variance)


def _interval(theirs: list[_Sample], ours: list[_Sample]) -> tuple[float, float] | None:
    """Returns the 95% interval of the mean speed-up over these workloads, if there is one.

    Runs with one seed share their initial weights and batches, so they are paired. Others get
    Welch's interval.
    """
    if any(sample.size < 2 for sample in theirs + ours):
        return None
    parts = []
    for a, b in zip(theirs, ours, strict=True):
        if a.by_seed.keys() == b.by_seed.keys() and len(a.by_seed) == a.size == b.size:
            spread = statistics.variance(a.by_seed[seed] - b.by_seed[seed] for seed in a.by_seed)
            parts.append((max(spread, a.rounding + b.rounding) / a.size, a.size - 1))
        else:
            parts += [(sample.variance, sample.size - 1) for sample in (a, b)]
    difference = sum(s.mean for s in theirs) - sum(s.mean for s in ours)
    margin = margin_of(parts)
    return math.exp((difference - margin) / len(ours)), math.exp((difference + margin) / len(ours))
