"""The official score: from trials to times, to performance profiles, to one number each."""

import collections
import dataclasses
import math
import statistics

import numpy as np

from ..errors import ShimError, did_you_mean
from .completeness import Studies, gaps, shortfalls
from .logs import Logs, Trial
from .marks import caveats
from .problems import Problem
from .targets import HELD_OUT, base_of

TAUS = np.linspace(1, 4, 100)


@dataclasses.dataclass(frozen=True)
class Scores:
    """The scores hold each study's best trial, from which they compute times and rankings."""

    by: str  # "time" or "steps"
    workloads: list[str]
    best: dict[tuple[str, str], dict[str, Trial]]  # By submission and workload, then by study.
    submissions: list[str]
    problems: list[Problem]
    studies: Studies
    incomplete: dict[str, str]  # By submission, for those that are: what is lacking.
    tuned_on_other_code: frozenset[str]  # The submissions of which some trial was.
    why_steps: str  # A sentence, if steps are scored because seconds can't be.

    @property
    def unit(self) -> str:
        """Returns what is counted up to a target: "steps" or "seconds"."""
        return "steps" if self.by == "steps" else "seconds"

    def note(self, submission: str) -> str:
        """Returns the caveats on a submission's trials, or an empty text."""
        own = (studies for (name, _), studies in self.studies.items() if name == submission)
        trials = [trial for studies in own for study in studies.values() for trial in study]
        return caveats(
            is_tuned_on_other_code=submission in self.tuned_on_other_code,
            fresh_batches=sum(trial.outcome.get("steps", 0) for trial in trials),
            echoed_batches=sum(trial.echoed_batches for trial in trials),
        )

    def has_target(self, workload: str) -> bool:
        """Returns whether a workload has a target."""
        found = (studies for (_, name), studies in self.best.items() if name == workload)
        return any(trial.target.is_set for studies in found for trial in studies.values())

    def tuning_trials(self, submission: str, workload: str) -> int | None:
        """Returns how many trials tuned a submission, which is 0 for self-tuning's defaults.

        It returns `None` if that is unknown, or if the trials ran another version of the code.
        """
        studies = self.studies.get((submission, workload), {}).values()
        if any(trial.is_tuned_on_other_code for trials in studies for trial in trials):
            return None
        for trials in studies:
            first = trials[0]
            if first.ruleset == "external":
                return len(trials)
            if "tuned_with" in first.facts:
                return first.facts["tuned_with"] or (None if first.facts["hparams"] else 0)
        return None

    def by_study(self, submission: str, workload: str) -> dict[str, float]:
        """Returns each study's time or steps to the target, with infinity for a miss."""
        trials = self.best.get((submission, workload), {})
        return {study: trial.to_target(self.by) for study, trial in trials.items()}

    def time(self, submission: str, workload: str) -> float:
        """Returns the median over the studies of the time or the steps to the target."""
        return statistics.median(self.by_study(submission, workload).values() or [math.inf])

    def profiles(self) -> dict[str, np.ndarray]:
        """Returns each submission's performance profile.

        For each factor in `TAUS`, that is the fraction of workloads on which it is within that
        factor of the fastest submission.
        """
        times = np.array([[self.time(s, w) for w in self.workloads] for s in self.submissions])
        times = _without_variants(dict(zip(self.workloads, times.T, strict=True)))
        # Where nobody reaches a target the ratios are NaN, which is within no factor.
        with np.errstate(invalid="ignore"):
            fractions = ((times / times.min(axis=0))[..., None] <= TAUS).mean(axis=1)
        return dict(zip(self.submissions, fractions, strict=True))

    def ranking(self) -> dict[str, float]:
        """Returns each submission's score, highest first."""
        span = TAUS[-1] - TAUS[0]
        scores = {s: float(np.trapezoid(p, TAUS) / span) for s, p in self.profiles().items()}
        return dict(sorted(scores.items(), key=lambda item: -item[1]))

    def require(self, submission: str) -> None:
        """Raises `ShimError` if the logs have no such submission."""
        if submission not in self.submissions:
            hint = did_you_mean(submission, self.submissions)
            names = ", ".join(self.submissions)
            raise ShimError(
                f"The logs have no submission {submission!r}.{hint} They have: {names}."
            )


def _without_variants(times: dict[str, np.ndarray]) -> np.ndarray:
    """Applies the rule of AlgoPerf v0.5, by which a held-out variant can only cancel a result.

    The result on the base workload is cancelled unless the variant is reached within four times the
    best time of those that reach the base.
    """
    bases = {name: base for name in times if (base := base_of(name)) in times}
    for variant, base in bases.items():
        counted = np.where(np.isfinite(times[base]), times[variant], np.inf)
        is_kept = np.isfinite(counted) & (counted <= 4 * counted.min())
        times[base] = np.where(
            is_kept & (times[base] <= 4 * times[base].min()), times[base], np.inf
        )
    return np.stack([own for name, own in times.items() if name not in bases], 1)


def score(logs: Logs, tuning_ruleset: str | None, by: str | None) -> Scores:
    """Chooses the trial that counts in each study, and returns the scores.

    Under external tuning, a study takes the trial that needs the fewest evaluations.

    `tuning_ruleset` is for logs that record none. The others go by their own. `by` is "time" or
    "steps"; `None` means the time if every trial was timed, and else the steps.
    """
    measure, why_steps = _measure(logs.trials, by)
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
        return min(trials, key=lambda trial: _sort_key(trial, measure))

    best = {
        key: {s: choose(trials) for s, trials in found.items()} for key, found in studies.items()
    }
    return Scores(
        by=measure,
        workloads=workloads,
        best=best,
        submissions=submissions,
        problems=problems,
        studies=dict(studies),
        incomplete=shortfalls(studies, submissions, workloads),
        tuned_on_other_code=frozenset(
            t.submission for t in logs.trials if t.is_tuned_on_other_code
        ),
        why_steps=why_steps,
    )


def _measure(trials: list[Trial], by: str | None) -> tuple[str, str]:
    """Returns what is scored, and a sentence that says why if that is not the default."""
    untimed = sum(not trial.is_timed for trial in trials)
    if by == "steps" or not untimed:
        return by or "time", ""
    reason = f"{untimed} of {len(trials)} trials used a compile cache or shared a compile"
    if by == "time":
        raise ShimError(
            f"Seconds can't be scored, since {reason}. Pass --by=steps, or run the trials with "
            "--timed."
        )
    return "steps", f"Steps are scored in place of seconds, since {reason}."


def _sort_key(trial: Trial, by: str) -> tuple[float, float]:
    """Returns a sort key: the earliest evaluation at the target, or else the nearest miss."""
    if (hit := trial.hit()) is not None:
        return hit, trial.to_target(by)
    shortfall = trial.target.shortfall(trial.best_value())
    return math.inf, math.inf if math.isnan(shortfall) else shortfall
