"""Where each submission ends at an equal budget, and how sure a difference from the baseline is."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import ShimError
from .logs import Trial
from .scoring import Scores
from .speedups import WITHIN_NOISE, margin_of
from .typeset import Table


class Final(NamedTuple):
    """Of one submission on one workload. A diverged trial has an infinite loss."""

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
    difference: float  # The mean of the loss minus the baseline's with the same seed.
    difference_low: float
    difference_high: float
    verdict: str
    incomplete: str


def _mean(values: Sequence[float]) -> tuple[float, float, float, float]:
    """With the deviation and the ends of the interval, which take two finite values."""
    mean = sum(values) / len(values) if values else math.nan
    if len(values) < 2 or not math.isfinite(mean):
        return mean, math.nan, math.nan, math.nan
    deviation = statistics.stdev(values)
    margin = margin_of([(deviation**2 / len(values), len(values) - 1)])
    return mean, deviation, mean - margin, mean + margin


def _by_seed(scores: Scores, submission: str, workload: str) -> dict[object, Trial]:
    """Of a study's several trials, the one that ends best counts."""
    studies = scores.studies.get((submission, workload), {}).values()
    ended = ([t for t in trials if t.outcome and not t.was_given_up()] for trials in studies)
    chosen = (min(trials, key=Trial.final_loss) for trials in ended if trials)
    return {trial.study if trial.seed is None else trial.seed: trial for trial in chosen}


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


def finals(scores: Scores, baseline: str | None) -> list[Final]:
    if baseline:
        scores.require(baseline)
    rows = []
    for workload in scores.workloads:
        found = {name: _by_seed(scores, name, workload) for name in scores.submissions}
        _check_budget(workload, [trial for own in found.values() for trial in own.values()])
        theirs = found.get(baseline or "", {})
        for name, own in (item for item in found.items() if item[1]):
            pairs = own.keys() & theirs.keys() if name != baseline else ()
            gaps = [own[seed].final_loss() - theirs[seed].final_loss() for seed in pairs]
            (gap, _, low, high), trials = _mean(gaps), list(own.values())
            verdict = "better" if high < 0 else "worse" if low > 0 else WITHIN_NOISE
            verdict = verdict if math.isfinite(low) else "too few seeds" * bool(gaps)
            lost = sum(math.isinf(trial.final_loss()) for trial in trials)
            rows.append(
                Final._make(
                    [
                        *(workload, name, len(trials), scores.tuning_trials(name, workload)),
                        max(trial.outcome.get("steps", 0) for trial in trials),
                        *_mean([trial.final_loss() for trial in trials]),
                        _mean(
                            [t.evaluations[-1].value if t.evaluations else math.nan for t in trials]
                        )[0],
                        dataclasses.replace(scores, by="steps").time(name, workload),
                        *(gap, low, high, f"{lost} diverged or crashed" if lost else verdict),
                        scores.incomplete.get(name, ""),
                    ]
                )
            )
    if not rows:
        raise ShimError("No trial has finished under our runner. Let the study end first.")
    return rows


def finals_table(rows: Sequence[Final], baseline: str | None) -> Table:
    def shown(value: float, form: str = ".4g") -> str:
        return format(value, form) if math.isfinite(value) else "-"

    def ranged(mean: float, low: float, high: float, form: str) -> str:
        return shown(mean, form) + f" ({low:{form}} to {high:{form}})" * math.isfinite(low)

    header = ["workload", "submission", "seeds", "tuning trials", "final loss", "deviation"]
    header += [
        "final metric",
        "steps to target",
        *[f"against {baseline}"] * bool(baseline),
        "verdict",
    ]
    cells = [
        [
            *(
                r.workload,
                r.submission,
                str(r.seeds),
                "-" if r.tuning_trials is None else str(r.tuning_trials),
            ),
            *(ranged(r.loss, r.low, r.high, ".4g"), shown(r.deviation, ".2g"), shown(r.metric)),
            shown(r.steps_to_target, ",.0f"),
            *[ranged(r.difference, r.difference_low, r.difference_high, "+.2g")] * bool(baseline),
            "; ".join(filter(None, (r.verdict, r.incomplete and f"incomplete: {r.incomplete}"))),
        ]
        for r in rows
    ]
    return Table(header, cells)
