"""The official score: from trials to times, to performance profiles, to one number each."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..errors import ShimError, did_you_mean
from .logs import Logs, Trial
from .targets import OFFICIAL

TAUS = np.linspace(1, 4, 100)
ALL_WORKLOADS = "geometric mean"


class Speedup(NamedTuple):
    """The baseline's time over the submission's, and the range of that ratio over the studies."""

    ratio: float
    low: float
    high: float
    workloads: int  # How many it covers: those whose target both reached.


@dataclasses.dataclass(frozen=True)
class Scores:
    by: str  # "time" or "steps"
    workloads: list[str]
    best: dict[tuple[str, str], dict[str, Trial]]  # By submission and workload, then by study.
    submissions: list[str]
    problems: list[str]

    def by_study(self, submission: str, workload: str) -> dict[str, float]:
        trials = self.best.get((submission, workload), {})
        return {study: trial.to_target(self.by) for study, trial in trials.items()}

    def time(self, submission: str, workload: str) -> float:
        return statistics.median(self.by_study(submission, workload).values() or [math.inf])

    def profiles(self) -> dict[str, np.ndarray]:
        """For each of `TAUS`, the share of workloads within that factor of the fastest."""
        times = np.array([[self.time(s, w) for w in self.workloads] for s in self.submissions])
        # Where nobody reaches a target the ratios are NaN, which is within no factor.
        with np.errstate(invalid="ignore"):
            shares = ((times / times.min(axis=0))[..., None] <= TAUS).mean(axis=1)
        return dict(zip(self.submissions, shares, strict=True))

    def ranking(self) -> dict[str, float]:
        """The scores, highest first."""
        span = TAUS[-1] - TAUS[0]
        scores = {s: float(np.trapezoid(p, TAUS) / span) for s, p in self.profiles().items()}
        return dict(sorted(scores.items(), key=lambda item: -item[1]))

    def speedups(self, submission: str, baseline: str) -> dict[str, Speedup]:
        """By workload, and under `ALL_WORKLOADS`. A study that misses has a ratio of 0."""
        if baseline not in self.submissions:
            hint, names = did_you_mean(baseline, self.submissions), ", ".join(self.submissions)
            raise ShimError(f"The logs have no submission {baseline!r}.{hint} They have: {names}.")
        result: dict[str, Speedup] = {}
        for workload in self.workloads:
            reference, own = self.time(baseline, workload), self.time(submission, workload)
            if math.isfinite(reference) and math.isfinite(own):
                ratios = [reference / t for t in self.by_study(submission, workload).values()]
                result[workload] = Speedup(reference / own, min(ratios), max(ratios), 1)
        if result:
            ratio, low, high, _ = (
                math.prod(x) ** (1 / len(x)) for x in zip(*result.values(), strict=True)
            )
            result[ALL_WORKLOADS] = Speedup(ratio, low, high, len(result))
        return result


def score(logs: Logs, tuning_ruleset: str | None, by: str) -> Scores:
    """Unless the ruleset is "self", a study takes its fastest trial."""
    studies: dict[tuple[str, str], dict[str, list[Trial]]] = collections.defaultdict(dict)
    for trial in logs.trials:
        studies[trial.submission, trial.workload].setdefault(trial.study, []).append(trial)
    submissions, workloads = (sorted({key[i] for key in studies}) for i in (0, 1))
    problems = [*logs.problems, *_gaps(studies, submissions, workloads, tuning_ruleset)]

    def choose(trials: list[Trial]) -> Trial:
        if tuning_ruleset == "self":
            return min(trials, key=lambda trial: trial.number)
        return min(trials, key=lambda trial: (trial.to_target(by), _shortfall(trial)))

    best = {
        key: {s: choose(trials) for s, trials in found.items()} for key, found in studies.items()
    }
    return Scores(by, workloads, best, submissions, problems)


def _shortfall(trial: Trial) -> float:
    """Among trials that all miss, the report shows the one that came closest."""
    gaps = (abs(e.value - trial.target.value) for e in trial.evaluations if math.isfinite(e.value))
    return min(gaps, default=math.inf)


def _gaps(
    studies: dict[tuple[str, str], dict[str, list[Trial]]],
    submissions: list[str],
    workloads: list[str],
    tuning_ruleset: str | None,
) -> Iterator[str]:
    if OFFICIAL.keys() & workloads and (absent := sorted(OFFICIAL.keys() - workloads)):
        yield f"No submission has {', '.join(absent)}; scores leave that out."
    most_studies = max(map(len, studies.values()))
    most_trials = max(len(trials) for found in studies.values() for trials in found.values())
    for submission in submissions:
        for workload in workloads:
            found, name = studies.get((submission, workload), {}), f"{submission} on {workload}"
            if not found:
                yield f"{name} is missing; it counts as missing the target."
            elif len(found) < most_studies:
                yield f"{name} has {len(found)} of {most_studies} studies; the median is of those."
            for study, trials in found.items():
                if tuning_ruleset == "self" and len(trials) > 1:
                    yield f"{name} has {len(trials)} trials in {study}; only the first counts."
                elif tuning_ruleset != "self" and len(trials) < most_trials:
                    yield f"{name} has {len(trials)} of {most_trials} trials in {study}."
