"""The official score: from trials to times, to performance profiles, to one number each."""

import collections
import dataclasses
import math
import statistics

import numpy as np

from ..errors import ShimError, did_you_mean
from .completeness import Studies, gaps, shortfalls
from .logs import Logs, Trial
from .problems import Problem
from .targets import HELD_OUT, base_of

TAUS = np.linspace(1, 4, 100)


@dataclasses.dataclass(frozen=True)
class Scores:
    by: str  # "time" or "steps"
    workloads: list[str]
    best: dict[tuple[str, str], dict[str, Trial]]  # By submission and workload, then by study.
    submissions: list[str]
    problems: list[Problem]
    studies: Studies
    incomplete: dict[str, str]  # By submission, for those that are: what is lacking.

    def tuning_trials(self, submission: str, workload: str) -> int | None:
        """How many trials chose its point, or may in a study. Self-tuning's defaults have 0."""
        for trials in self.studies.get((submission, workload), {}).values():
            first = trials[0]
            if first.ruleset == "external":
                return len(trials)
            if "tuned_with" in first.facts:
                return first.facts["tuned_with"] or (None if first.facts["hparams"] else 0)
        return None

    def by_study(self, submission: str, workload: str) -> dict[str, float]:
        trials = self.best.get((submission, workload), {})
        return {study: trial.to_target(self.by) for study, trial in trials.items()}

    def time(self, submission: str, workload: str) -> float:
        return statistics.median(self.by_study(submission, workload).values() or [math.inf])

    def profiles(self) -> dict[str, np.ndarray]:
        """For each of `TAUS`, the share of workloads within that factor of the fastest."""
        times = np.array([[self.time(s, w) for w in self.workloads] for s in self.submissions])
        times = _without_variants(dict(zip(self.workloads, times.T, strict=True)))
        # Where nobody reaches a target the ratios are NaN, which is within no factor.
        with np.errstate(invalid="ignore"):
            shares = ((times / times.min(axis=0))[..., None] <= TAUS).mean(axis=1)
        return dict(zip(self.submissions, shares, strict=True))

    def ranking(self) -> dict[str, float]:
        """The scores, highest first."""
        span = TAUS[-1] - TAUS[0]
        scores = {s: float(np.trapezoid(p, TAUS) / span) for s, p in self.profiles().items()}
        return dict(sorted(scores.items(), key=lambda item: -item[1]))

    def require(self, submission: str) -> None:
        if submission not in self.submissions:
            hint, names = did_you_mean(submission, self.submissions), ", ".join(self.submissions)
            raise ShimError(
                f"The logs have no submission {submission!r}.{hint} They have: {names}."
            )


def _without_variants(times: dict[str, np.ndarray]) -> np.ndarray:
    """By the rule of v0.5, a held-out variant only cancels the result on its base workload.

    It does so unless it is reached within four times the best time of those that reach the base.
    """
    bases = {name: base for name in times if (base := base_of(name)) in times}
    for variant, base in bases.items():
        counted = np.where(np.isfinite(times[base]), times[variant], np.inf)
        is_kept = np.isfinite(counted) & (counted <= 4 * counted.min())
        times[base] = np.where(
            is_kept & (times[base] <= 4 * times[base].min()), times[base], np.inf
        )
    return np.stack([own for name, own in times.items() if name not in bases], 1)


def score(logs: Logs, tuning_ruleset: str | None, by: str) -> Scores:
    """Under external tuning, a study takes the trial that needs the fewest evaluations.

    `tuning_ruleset` is for logs that record none. The others go by their own.
    """
    studies: Studies = collections.defaultdict(dict)
    # The baseline of v0.5 ran on every variant, but only those that were held out count.
    drawn = HELD_OUT.keys() <= {trial.workload for trial in logs.trials}
    for trial in logs.trials:
        if tuning_ruleset == "self" and trial.ruleset == "external":
            raise ShimError(
                f"{trial.folder} was run under external tuning. Remove --tuning_ruleset=self."
            )
        if not (drawn and base_of(trial.workload) and trial.workload not in HELD_OUT):
            studies[trial.submission, trial.workload].setdefault(trial.study, []).append(trial)
    submissions, workloads = (sorted({key[i] for key in studies}) for i in (0, 1))
    problems = [*logs.problems, *gaps(studies, submissions, workloads, tuning_ruleset)]

    def choose(trials: list[Trial]) -> Trial:
        if (trials[0].ruleset or tuning_ruleset) == "self":
            return min(trials, key=lambda trial: trial.number)
        return min(trials, key=lambda trial: _merit(trial, by))

    best = {
        key: {s: choose(trials) for s, trials in found.items()} for key, found in studies.items()
    }
    return Scores(
        by,
        workloads,
        best,
        submissions,
        problems,
        dict(studies),
        shortfalls(studies, submissions, workloads),
    )


def _merit(trial: Trial, by: str) -> tuple[float, float]:
    """Among trials that all miss, the report shows the one that came closest."""
    if (hit := trial.hit()) is not None:
        return hit, trial.to_target(by)
    shortfall = abs(trial.best_value() - trial.target.value)
    return math.inf, math.inf if math.isnan(shortfall) else shortfall
