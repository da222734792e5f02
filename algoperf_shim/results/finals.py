"""Where each submission ends at an equal budget, and how sure a difference from the baseline is."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import ShimError
from .differences import TOO_FEW_SEEDS, Estimate, are_paired, deviation_of, difference_of, mean_of
from .logs import Trial
from .marks import joined
from .scoring import Scores
from .speedups import WITHIN_NOISE

Runs = dict[object, Trial]  # By seed.


class Final(NamedTuple):
    """A row of final results covers one submission on one workload. Divergence is infinite loss."""

    workload: str
    submission: str
    seeds: int
    tuning_trials: int | None
    steps: float
    loss: float  # The mean over the seeds of the last validation loss.
    deviation: float
    low: float  # The 95% interval of that mean.
    high: float
    metric: float  # The mean of the workload's own metric.
    steps_to_target: float  # Their median.
    difference: float  # The loss minus the baseline's.
    difference_low: float
    difference_high: float
    verdict: str  # By the workload's own metric.
    incomplete: str
    metric_name: str
    metric_difference: float  # The metric minus the baseline's.
    metric_difference_low: float
    metric_difference_high: float
    paired: bool | None  # Whether the differences are taken seed by seed.
    schedule_cut: bool  # Whether a step limit ended a trial before its schedule did.
    note: str


def finals(scores: Scores, baseline: str | None) -> list[Final]:
    """Returns the final results of each submission on each workload, at an equal budget."""
    if baseline:
        scores.require(baseline)
    rows = []
    for workload in scores.workloads:
        runs = {name: _by_seed(scores, name, workload) for name in scores.submissions}
        _check_budget(workload, [trial for own in runs.values() for trial in own.values()])
        for name in scores.submissions:
            if (name, workload) in scores.studies:
                theirs = runs[baseline] if baseline and name != baseline else None
                rows.append(_final(scores, name, workload, ours=runs[name], theirs=theirs))
    if not any(row.seeds for row in rows):
        raise ShimError(
            "No trial has a final result from our runner. Let the study end first, or restore "
            "the logs that were cut off."
        )
    return rows


def _by_seed(scores: Scores, submission: str, workload: str) -> Runs:
    """Returns each seed's trial, which is its study's trial with the best final metric."""
    runs: Runs = {}
    for trials in scores.studies.get((submission, workload), {}).values():
        if ended := [t for t in trials if t.has_final_result() and not t.was_pruned()]:
            best = min(ended, key=_sort_key)
            # Trials that record no seed pair with no other submission's.
            runs[best.folder if best.seed is None else best.seed] = best
    return runs


def _sort_key(trial: Trial) -> tuple[float, float]:
    loss = trial.final_loss()
    shortfall = trial.target.shortfall(trial.final_metric())
    return shortfall if math.isfinite(loss + shortfall) else math.inf, loss


def _check_budget(workload: str, trials: Sequence[Trial]) -> None:
    read = {t.examples: t for t in trials if math.isfinite(t.final_loss())}
    stopped = [t for t in trials if t.outcome["ending"] in ("target reached", "out of time")]
    largest = max((trial.batch_size for trial in trials), default=0)
    if stopped or (read and max(read) - min(read) >= largest):
        odd = stopped[0] if stopped else read[min(read)]
        raise ShimError(
            f"The trials on {workload} have no equal budget: {odd.submission} ended at step "
            f"{odd.outcome.get('steps')}, as {odd.outcome['ending']!r}. Run the study with "
            "--nostop_at_target, into a folder of its own."
        )


def _final(scores: Scores, name: str, workload: str, ours: Runs, theirs: Runs | None) -> Final:
    """Returns one submission's row on one workload.

    `theirs` are the baseline's runs, or `None` if this row is compared with none.
    """
    trials = [trial for study in scores.studies[name, workload].values() for trial in study]
    losses = [trial.final_loss() for trial in ours.values()]
    loss = mean_of(losses)
    loss_difference = difference_of(_losses(ours), _losses(theirs or {}))
    metric_difference = Estimate()
    if math.isfinite(loss_difference.mean):
        metric_difference = difference_of(
            _metrics(ours), _metrics(theirs or {}), resolution=trials[0].metric_resolution
        )
    lacking = sum(not trial.has_final_result() for trial in trials)
    cut = _cut_schedule(ours)
    return Final(
        workload=workload,
        submission=name,
        seeds=len(ours),
        tuning_trials=scores.tuning_trials(name, workload),
        steps=max((trial.outcome.get("steps", 0) for trial in ours.values()), default=0),
        loss=loss.mean,
        deviation=deviation_of(losses),
        low=loss.low,
        high=loss.high,
        metric=mean_of(list(_metrics(ours).values())).mean,
        steps_to_target=dataclasses.replace(scores, by="steps").time(name, workload),
        difference=loss_difference.mean,
        difference_low=loss_difference.low,
        difference_high=loss_difference.high,
        verdict=_verdict(ours, theirs, loss=loss_difference, metric=metric_difference),
        incomplete=joined(
            scores.incomplete.get(name, ""),
            f"trials left out for lack of a final result: {lacking}" if lacking else "",
        ),
        metric_name=trials[0].target.metric,
        metric_difference=metric_difference.mean,
        metric_difference_low=metric_difference.low,
        metric_difference_high=metric_difference.high,
        paired=are_paired(ours, theirs) if ours and theirs else None,
        schedule_cut=bool(cut),
        note=joined(cut, scores.note(name)),
    )


def _losses(runs: Runs) -> dict[object, float]:
    return {seed: trial.final_loss() for seed, trial in runs.items()}


def _metrics(runs: Runs) -> dict[object, float]:
    return {seed: trial.final_metric() for seed, trial in runs.items()}


def _cut_schedule(runs: Runs) -> str:
    """Says where a step limit ended one of the runs before its schedule did, if it did."""
    for trial in runs.values():
        steps = trial.outcome.get("steps")
        schedule = trial.schedule_steps
        if trial.outcome["ending"] == "step limit" and steps and schedule and steps < schedule:
            return f"ended at step {steps:,} of a {schedule:,}-step schedule"
    return ""


def _failures(runs: Runs, subject: str = "") -> str:
    counts = collections.Counter(
        "crashed" if trial.outcome["ending"] == "crashed" else "diverged"
        for trial in runs.values()
        if math.isinf(trial.final_loss())
    )
    return joined(*(f"{subject}{how} on {n} of {len(runs)} seeds" for how, n in counts.items()))


def _verdict(ours: Runs, theirs: Runs | None, loss: Estimate, metric: Estimate) -> str:
    """Returns what the differences show, or the reason why they show nothing."""
    if not ours:
        return "no final result"
    if failures := joined(_failures(ours), _failures(theirs or {}, subject="the baseline ")):
        return failures
    if theirs is None:
        return ""
    if not theirs:
        return "the baseline has no final result"
    if _cut_schedule(ours):
        return "no verdict before the schedule's end"
    if _cut_schedule(theirs):
        return "no verdict before the end of the baseline's schedule"
    target = next(iter(ours.values())).target
    by_loss = loss.verdict(higher_is_better=False)
    by_metric = metric.verdict(higher_is_better=target.higher_is_better)
    if math.isnan(metric.mean) and by_loss != TOO_FEW_SEEDS:
        return f"{by_loss} in loss; {target.metric} is undefined"
    if by_loss in (by_metric, WITHIN_NOISE):
        return by_metric
    return f"{by_metric} in {target.metric}, but {by_loss} in loss"
