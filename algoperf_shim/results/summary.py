"""Scores and trials as rows of text for a person, and as CSV files."""

import collections
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .logs import Logs, Trial
from .marks import batch_counts, joined
from .scoring import Scores
from .speedups import ALL_WORKLOADS, WITHIN_NOISE, Speedup, counts_examples, speedups
from .step_logs import Fault
from .tables import write_csv
from .typeset import Table

_NO_TARGET = "no target"
_FOOTNOTES = {
    "†": "† A study missed the target, among this row's own. The interval counts it at the end "
    "of its run, and so may be too narrow.",
    "‡": "‡ A study of the baseline missed the target, and is counted at the end of its run.",
    "×?": "? With a single study there is no interval, so the difference may be noise.",
}


def amount(value: float, by: str) -> str:
    """Returns seconds or steps as text, with a dash for a miss."""
    if not math.isfinite(value):
        return "-"
    return f"{value:,.0f}" if by == "steps" or value >= 1000 else f"{value:.1f}"


def marks_of(scores: Scores, name: str, baseline: str | None = None) -> dict[str, str]:
    """Returns the caveats on a submission, and on a baseline if given, by their columns."""
    incomplete = scores.incomplete.get(name, "")
    note = scores.note(name)
    if baseline and baseline != name:
        if baseline in scores.incomplete:
            incomplete = joined(incomplete, f"{baseline} has {scores.incomplete[baseline]}")
        if scores.note(baseline):
            note = joined(note, f"{baseline} was {scores.note(baseline)}")
    return {"incomplete": incomplete, "note": note}


def marked(table: Table, scores: Scores, baseline: str | None = None) -> Table:
    """Adds a column for each kind of mark that some row has. A row starts with its submission."""
    marks = [marks_of(scores, row[0], baseline) for row in table.rows]
    columns = [column for column in ("incomplete", "note") if any(own[column] for own in marks)]
    rows = [
        [*row, *(own[column] for column in columns)]
        for row, own in zip(table.rows, marks, strict=True)
    ]
    return Table([*table.header, *columns], rows)


def leaderboard(scores: Scores, names: Sequence[str]) -> Table:
    """Returns a table of each submission's score and its times to the targets."""
    rows = []
    ranking = scores.ranking()
    for name in names:
        times = {workload: scores.time(name, workload) for workload in scores.workloads}
        reached = f"{sum(map(math.isfinite, times.values()))}/{len(times)}"
        cells = [
            amount(time, scores.by) if scores.has_target(workload) else _NO_TARGET
            for workload, time in times.items()
        ]
        rows.append([name, f"{ranking[name]:.4f}", reached, *cells])
    return marked(Table(["submission", "score", "targets", *scores.workloads], rows), scores)


def spread_table(scores: Scores, names: Sequence[str]) -> Table:
    """Returns a table of the median, the least and the most time to target over the seeds."""
    rows = []
    for name, workload in itertools.product(names, scores.workloads):
        if times := sorted(scores.by_study(name, workload).values()):
            three = (scores.time(name, workload), times[0], times[-1])
            tuned = scores.tuning_trials(name, workload)
            cells = [str(len(times)), *(amount(x, scores.by) for x in three)]
            rows.append([name, workload, *cells, "-" if tuned is None else str(tuned)])
    header = ["submission", "workload", "seeds", "median", "least", "most", "tuning trials"]
    return marked(Table(header, rows), scores)


def speedup_basis(scores: Scores, baseline: str, names: Sequence[str]) -> str:
    """Says what a speed-up compares. It goes with every table of them."""
    text = (
        f"A speed-up over {baseline} compares the {scores.unit} to the workload's target, which a "
        "rival may cross in the middle of its schedule; the race command compares final losses."
    )
    in_examples = [
        workload
        for workload in scores.workloads
        if any(counts_examples(scores, name, baseline, workload) for name in names)
    ]
    if in_examples:
        text += f" On {', '.join(in_examples)} the batch sizes differ, so it counts examples."
    return text


def _interval(speedup: Speedup) -> str:
    if speedup.interval is None:
        return "-"
    low, high = speedup.interval
    return f"{low:.2f} to {high:.2f}"


def _why_no_speedup(scores: Scores, name: str, baseline: str, workload: str) -> str:
    if not scores.has_target(workload):
        return _NO_TARGET
    sides = {"submission": name, "baseline": baseline}.items()
    missing = [side for side, entry in sides if math.isinf(scores.time(entry, workload))]
    return f"{' and '.join(missing)} missed"


def speedup_table(scores: Scores, baseline: str, names: Sequence[str]) -> Table:
    """Returns a table of speed-ups, with a row for each submission."""

    def text(name: str, column: str, speedup: Speedup | None) -> str:
        if speedup is None:
            is_mean = column == ALL_WORKLOADS
            return "-" if is_mean else _why_no_speedup(scores, name, baseline, column)
        if not speedup.ratio:
            return f"misses {speedup.missed_targets}"
        if speedup.interval is None:
            return f"{speedup.ratio:.2f}×" + ("" if name == baseline else "?")
        daggers = ("†" if speedup.misses else "") + ("‡" if speedup.baseline_misses else "")
        noise = f", {WITHIN_NOISE}" if speedup.verdict == WITHIN_NOISE else ""
        return f"{speedup.ratio:.2f}× ({_interval(speedup)}{daggers}{noise})"

    rows = []
    for name in names:
        found = speedups(scores, name, baseline)
        count = found[ALL_WORKLOADS].workloads if found else 0
        cells = [text(name, c, found.get(c)) for c in (ALL_WORKLOADS, *scores.workloads)]
        rows.append([name, cells[0], str(count), *cells[1:]])
    table = Table(["submission", ALL_WORKLOADS, "over", *scores.workloads], rows)
    return marked(table, scores, baseline=baseline)


def footnotes(table: Table) -> list[str]:
    """Returns the footnotes for the marks in a `speedup_table`."""
    cells = " ".join(cell for row in table.rows for cell in row[1:])
    return [note for mark, note in _FOOTNOTES.items() if mark in cells]


def _verdict(speedup: Speedup) -> str:
    """Returns a speed-up's verdict, and how many studies of each side missed the target."""
    counts = {"submission": speedup.misses, "baseline": speedup.baseline_misses}
    misses = [
        f"the {side} missed in {count} {'study' if count == 1 else 'studies'}"
        for side, count in counts.items()
        if count
    ]
    return joined(speedup.verdict, *misses)


def speedup_list(scores: Scores, baseline: str, names: Sequence[str]) -> Table:
    """Returns a table of speed-ups with a row for each workload, narrow enough for a paper."""
    rows = []
    for name in (name for name in names if name != baseline):
        found = speedups(scores, name, baseline)
        # `found` holds the mean too, which is worth a row only over two or more workloads.
        mean = [ALL_WORKLOADS] if len(found) > 2 else []
        for workload in [*scores.workloads, *mean]:
            if speedup := found.get(workload):
                ratio = f"{speedup.ratio:.2f}×" if speedup.ratio else "-"
                cells = [ratio, _interval(speedup), _verdict(speedup)]
            else:
                cells = ["-", "-", _why_no_speedup(scores, name, baseline, workload)]
            count = f" of {speedup.workloads}" if speedup and workload == ALL_WORKLOADS else ""
            rows.append([name, workload + count, *cells])
    header = ["submission", "workload", "speed-up", "95% interval", "verdict"]
    return marked(Table(header, rows), scores, baseline=baseline)


def _named(trial: Trial) -> list[str]:
    return [trial.submission, trial.study.removeprefix("study_"), str(trial.number)]


def trial_table(logs: Logs, trials: Sequence[Trial], metric: str) -> Table:
    """Returns a table of each trial's outcome and hyperparameters."""
    header = ["submission", "study", "trial", "outcome", "seconds to target", "steps to target"]
    rows = []
    for trial in trials:
        best = trial.best_value()
        configuration = logs.read_json(trial.folder / "hparams.json")
        rows.append(
            [
                *_named(trial),
                _outcome(trial),
                amount(trial.to_target("time"), "time") if trial.is_timed else "not timed",
                amount(trial.to_target("steps"), "steps"),
                "-" if math.isnan(best) else f"{best:.5g}",
                ", ".join(f"{key}={_text(value)}" for key, value in configuration.items())
                or "none",
            ]
        )
    return Table([*header, f"best {metric}", "hyperparameters"], rows)


def _outcome(trial: Trial) -> str:
    outcome = "target missed" if trial.hit() is None else "target reached"
    if not trial.target.is_set:
        outcome = _NO_TARGET
    if trial.cut_short and not trial.outcome:
        outcome = "not finished"
    if trial.diverged():
        outcome = "diverged" if trial.hit() is None else "target reached, then diverged"
    details = [str(trial.outcome[key]) for key in ("ending", "message") if trial.outcome.get(key)]
    echoes = batch_counts(trial.outcome.get("steps", 0), trial.echoed_batches)
    return joined(": ".join(dict.fromkeys((outcome, *details))), echoes)


def _text(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def fault_table(trials: Sequence[Trial], faults: Mapping[Path, Sequence[Fault]]) -> Table:
    """Returns a table of the parameters that made trials skip steps, the earliest first."""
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
    """Writes the scores, the times to target and any speed-ups as CSV files."""

    def write(name: str, rows: list[list[Any]], header: list[str], over: str | None = None) -> None:
        table = marked(Table(header, rows), scores, baseline=over)
        write_csv(folder / name, table.header, table.rows)

    folder.mkdir(parents=True, exist_ok=True)
    ranking = scores.ranking()
    write("scores.csv", list(map(list, ranking.items())), header=["submission", "score"])
    times = [[name, *(scores.time(name, w) for w in scores.workloads)] for name in ranking]
    write(f"{scores.by}_to_targets.csv", times, header=["submission", *scores.workloads])
    if not baseline:
        return
    header = ["submission", "baseline", "workload", "speedup", "low", "high", "workloads"]
    header += ["interval_low", "interval_high", "verdict", "misses", "baseline_misses", "compares"]
    rows = []
    for name in ranking:
        for workload, speedup in speedups(scores, name, baseline).items():
            row = [name, baseline, workload, speedup.ratio, speedup.low, speedup.high]
            row += [speedup.workloads, *(speedup.interval or ("", ""))]
            row += ["" if name == baseline else speedup.verdict]
            rows.append([*row, speedup.misses, speedup.baseline_misses, speedup.compares])
    write("speedups.csv", rows, header=header, over=baseline)
