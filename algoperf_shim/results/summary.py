"""Scores and trials as rows of text for a person, and as CSV files."""

import collections
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .logs import Logs, Trial
from .scoring import Scores
from .speedups import ALL_WORKLOADS, WITHIN_NOISE, Speedup, speedups
from .step_logs import Fault
from .tables import write_csv
from .typeset import Table

_FOOTNOTES = {
    "†": "† A study missed the target. The interval counts it at the end of its run, and so may "
    "be too narrow.",
    "×?": "? With a single study there is no interval, so the difference may be noise.",
}


def amount(value: float, by: str) -> str:
    if not math.isfinite(value):
        return "-"
    return f"{value:,.0f}" if by == "steps" or value >= 1000 else f"{value:.1f}"


def marked(table: Table, scores: Scores) -> Table:
    """Adds a last column that says what is lacking, if a row's submission is incomplete."""
    if not any(row[0] in scores.incomplete for row in table.rows):
        return table
    rows = [[*row, scores.incomplete.get(row[0], "")] for row in table.rows]
    return Table([*table.header, "incomplete"], rows)


def leaderboard(scores: Scores, names: Sequence[str]) -> Table:
    rows, ranking = [], scores.ranking()
    for name in names:
        times = [scores.time(name, workload) for workload in scores.workloads]
        reached = f"{sum(map(math.isfinite, times))}/{len(times)}"
        rows.append([name, f"{ranking[name]:.4f}", reached, *(amount(t, scores.by) for t in times)])
    return marked(Table(["submission", "score", "targets", *scores.workloads], rows), scores)


def spread_table(scores: Scores, names: Sequence[str]) -> Table:
    rows = []
    for name, workload in itertools.product(names, scores.workloads):
        if times := sorted(scores.by_study(name, workload).values()):
            three = (scores.time(name, workload), times[0], times[-1])
            tuned = scores.tuning_trials(name, workload)
            cells = [str(len(times)), *(amount(x, scores.by) for x in three)]
            rows.append([name, workload, *cells, "-" if tuned is None else str(tuned)])
    header = ["submission", "workload", "seeds", "median", "least", "most", "tuning trials"]
    return marked(Table(header, rows), scores)


def _interval(speedup: Speedup) -> str:
    if speedup.interval is None:
        return "-"
    return "{:.2f} to {:.2f}".format(*speedup.interval) + "†" * bool(speedup.misses)


def speedup_table(scores: Scores, baseline: str, names: Sequence[str]) -> Table:
    def text(name: str, speedup: Speedup | None) -> str:
        if speedup is None:
            return "-"
        if not speedup.ratio:
            return f"misses {speedup.misses}"
        if speedup.interval is None:
            return f"{speedup.ratio:.2f}×" + "?" * (name != baseline)
        noise = f", {WITHIN_NOISE}" * (speedup.verdict == WITHIN_NOISE)
        return f"{speedup.ratio:.2f}× ({_interval(speedup)}{noise})"

    rows = []
    for name in names:
        found = speedups(scores, name, baseline)
        count = found[ALL_WORKLOADS].workloads if found else 0
        cells = [text(name, found.get(column)) for column in (ALL_WORKLOADS, *scores.workloads)]
        rows.append([name, cells[0], str(count), *cells[1:]])
    return marked(Table(["submission", ALL_WORKLOADS, "over", *scores.workloads], rows), scores)


def footnotes(table: Table) -> list[str]:
    """Those that a `speedup_table` needs."""
    cells = " ".join(cell for row in table.rows for cell in row[1:])
    return [note for mark, note in _FOOTNOTES.items() if mark in cells]


def speedup_list(scores: Scores, baseline: str, names: Sequence[str]) -> Table:
    """With a row for each workload, it is narrow enough for a paper."""
    rows = []
    for name in (name for name in names if name != baseline):
        found = speedups(scores, name, baseline)
        for workload in [*scores.workloads, *[ALL_WORKLOADS] * (len(found) > 2)]:
            if speedup := found.get(workload):
                missed = f"; {speedup.misses} missed" * bool(speedup.misses)
                interval = _interval(speedup).rstrip("†")
                cells = [
                    f"{speedup.ratio:.2f}×" if speedup.ratio else "-",
                    interval,
                    speedup.verdict + missed,
                ]
            else:
                sides = {"submission": name, "baseline": baseline}.items()
                missing = [side for side, s in sides if math.isinf(scores.time(s, workload))]
                cells = ["-", "-", f"{' and '.join(missing)} missed"]
            count = f" of {speedup.workloads}" if speedup and workload == ALL_WORKLOADS else ""
            rows.append([name, workload + count, *cells])
    header = ["submission", "workload", "speed-up", "95% interval", "verdict"]
    return marked(Table(header, rows), scores)


def _named(trial: Trial) -> list[str]:
    return [trial.submission, trial.study.removeprefix("study_"), str(trial.number)]


def trial_table(logs: Logs, trials: Sequence[Trial], metric: str) -> Table:
    header = ["submission", "study", "trial", "outcome", "seconds to target", "steps to target"]
    rows = []
    for trial in trials:
        best, point = trial.best_value(), logs.read_json(trial.folder / "hparams.json")
        rows.append(
            [
                *_named(trial),
                _outcome(trial),
                *(amount(trial.to_target(by), by) for by in ("time", "steps")),
                "-" if math.isnan(best) else f"{best:.5g}",
                ", ".join(f"{key}={_text(value)}" for key, value in point.items()) or "none",
            ]
        )
    return Table([*header, f"best {metric}", "hyperparameters"], rows)


def _outcome(trial: Trial) -> str:
    outcome = "target missed" if trial.hit() is None else "target reached"
    if trial.cut_short and not trial.outcome:
        outcome = "not finished"
    if trial.diverged():
        outcome = "diverged" if trial.hit() is None else "target reached, then diverged"
    details = [str(trial.outcome[key]) for key in ("ending", "message") if trial.outcome.get(key)]
    return ": ".join(dict.fromkeys((outcome, *details)))


def _text(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def fault_table(trials: Sequence[Trial], faults: Mapping[Path, Sequence[Fault]]) -> Table:
    """A row for each parameter that made a trial skip steps, the earliest first."""
    rows = []
    for trial in trials:
        steps = collections.defaultdict(list)
        for fault in faults[trial.folder]:
            steps[fault.path, fault.kind].append(fault.step)
        for (path, kind), found in steps.items():
            counts = (amount(number, "steps") for number in (found[0], found[-1], len(found)))
            rows.append([*_named(trial), path, kind, *counts])
    header = ["submission", "study", "trial", "parameter", "in its", "first step", "last step"]
    return Table([*header, "logged skips"], rows)


def write_tables(scores: Scores, baseline: str | None, folder: Path) -> None:
    ranking = scores.ranking()
    rows = [
        (
            *(name, baseline, workload, *speedup[:4], *(speedup.interval or ("", ""))),
            *("" if name == baseline else speedup.verdict, speedup.misses),
        )
        for name in ranking
        for workload, speedup in (speedups(scores, name, baseline) if baseline else {}).items()
    ]
    folder.mkdir(parents=True, exist_ok=True)

    def write(
        name: str, header: Sequence[str], lines: Iterable[Sequence[Any]], *others: str
    ) -> None:
        """A row is marked if its submission is incomplete, or one of `others` is."""
        lacks = scores.incomplete
        more = [f"{other} has {lacks[other]}" for other in others if other in lacks]
        marks = ([*x, "; ".join(filter(None, [lacks.get(x[0]), *more]))] for x in lines)
        write_csv(
            folder / name, [*header, *["incomplete"] * bool(lacks)], marks if lacks else lines
        )

    write("scores.csv", ("submission", "score"), ranking.items())
    times = ((s, *(scores.time(s, workload) for workload in scores.workloads)) for s in ranking)
    write(f"{scores.by}_to_targets.csv", ("submission", *scores.workloads), times)
    if baseline:
        header = ("submission", "baseline", "workload", "speedup", "low", "high", "workloads")
        sureness = ("interval_low", "interval_high", "verdict", "misses")
        write("speedups.csv", (*header, *sureness), rows, baseline)
