"""A race's results in words: its tables, and the notes that belong under them."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from .envelopes import (
    BudgetRatio,
    Envelope,
    HeadToHead,
    Matchup,
    Standings,
    geometric_mean,
    mean_with_margin,
    speedups_by_budget,
)
from .speedups import ALL_WORKLOADS
from .typeset import Table

_MISSING = "-"
_CLEAR_LEAD = 1.1  # A smaller speed-up at a single budget is too often noise to be worth a note.


def race_tables(standings: Standings) -> dict[str, Table]:
    """Returns the tables by name. `metric_speedups` needs a workload with a metric of its own."""
    tables = {"speedups": _speedups_table(standings, by_metric=False)}
    if any(pair.by_metric for pair in standings.pairs.values()):
        tables["metric_speedups"] = _speedups_table(standings, by_metric=True)
    return tables | {
        "rivals": _rivals_table(standings),
        "final_losses": _final_losses_table(standings),
        "configurations": _configurations_table(standings),
    }


def ratio_text(ratio: BudgetRatio) -> str:
    """Spells a speed-up with its interval, as in "1.20× (1.10 to 1.31)" or "> 4.00×"."""
    if ratio.bound == "mixed":
        return f"{ratio.ratio:.2f}× (mixed bounds)"
    value, low, high = (f"{number:.2f}" for number in (ratio.ratio, ratio.low, ratio.high))
    text = f"{ratio.bound} {value}×".strip()
    if not ratio.freedom or (ratio.bound and value in (low, high)):
        return text
    if ratio.low == 0:
        return f"{text} (open)" if ratio.high == math.inf else f"{text} (at most {high})"
    return f"{text} (at least {low})" if ratio.high == math.inf else f"{text} ({low} to {high})"


def label_of(envelopes: Sequence[Envelope]) -> str:
    """Returns the name of these envelopes' entry, with its note and any mode but tuned."""
    modes = ["" if envelope.mode == "tuned" else envelope.mode for envelope in envelopes]
    notes = [envelope.note for envelope in envelopes]
    caveats = "; ".join(filter(None, [_summary(modes), _summary(notes)]))
    return f"{envelopes[0].entry} ({caveats})" if caveats else envelopes[0].entry


def _summary(by_workload: Sequence[str]) -> str:
    """Returns each different text once, and says so if it holds on only some workloads."""
    total = len(by_workload)
    return "; ".join(
        text if count == total else f"{text}, on {count} of {total} workloads"
        for text, count in collections.Counter(filter(None, by_workload)).items()
    )


def _ratio_of(result: Matchup | HeadToHead, *, by_metric: bool) -> BudgetRatio:
    return result.by_metric if by_metric and result.by_metric else result.by_loss


def _has_failed_runs(matchup: Matchup) -> bool:
    return bool(matchup.entry.failed_runs or matchup.rival.failed_runs)


def _workload_cell(matchup: Matchup | None, *, by_metric: bool) -> str:
    if matchup is None:
        return _MISSING
    text = ratio_text(_ratio_of(matchup, by_metric=by_metric))
    return f"{text} *" if _has_failed_runs(matchup) else text


def _mean_cell(pair: HeadToHead | None, *, by_metric: bool, workloads: int) -> str:
    """Returns a mean speed-up as text, with its number of workloads if below `workloads`."""
    if pair is None:
        return _MISSING
    matchups = pair.matchups.values()
    parts = [ratio_text(_ratio_of(pair, by_metric=by_metric))]
    if len(matchups) < workloads:
        parts.append(f"on {len(matchups)} of {workloads}")
    if any(_ratio_of(matchup, by_metric=by_metric).is_open for matchup in matchups):
        parts.append("†")
    if any(map(_has_failed_runs, matchups)):
        parts.append("*")
    return " ".join(parts)


def _speedups_table(standings: Standings, *, by_metric: bool) -> Table:
    """Returns the speed-ups with a row for each workload, of which there tend to be many."""
    baseline, *others = standings.entries
    with_baseline = {envelope.workload for envelope in standings.envelopes_of(baseline)}
    metrics = {e.workload: e.metric if e.has_own_metric else "loss" for e in standings.envelopes}
    rows = []
    for workload in standings.workloads:
        name = f"{workload} ({metrics[workload]})" if by_metric else workload
        matchups = [standings.over_baseline(entry, workload) for entry in others]
        cells = [_workload_cell(matchup, by_metric=by_metric) for matchup in matchups]
        rows.append([name, "1.00×" if workload in with_baseline else _MISSING, *cells])

    total = len(standings.workloads)
    pairs = [standings.pairs.get((entry, baseline)) for entry in others]
    means = [_mean_cell(pair, by_metric=by_metric, workloads=total) for pair in pairs]
    rows.append([f"{ALL_WORKLOADS} of {total}", "1.00×", *means])

    by_entry = [standings.envelopes_of(entry) for entry in standings.entries]
    rows.append(["mode", *(_summary([e.mode for e in own]) for own in by_entry)])
    notes = [_summary([envelope.note for envelope in own]) for own in by_entry]
    if any(notes):
        rows.append(["note", *notes])
    return Table(header=["workload", f"{baseline} (baseline)", *others], rows=rows)


def _rivals_table(standings: Standings) -> Table:
    rows = []
    for entry in standings.entries:
        pairs = [standings.pairs.get((entry, rival)) for rival in standings.entries]
        total = len(standings.workloads)
        means = [_mean_cell(pair, by_metric=False, workloads=total) for pair in pairs]
        rows.append([label_of(standings.envelopes_of(entry)), *means])
    return Table(header=["entry", *(f"over {rival}" for rival in standings.entries)], rows=rows)


def _final_losses_table(standings: Standings) -> Table:
    header = ["workload", "entry", "mode", "steps", "examples", "tuning trials", "seeds"]
    header += ["final loss", "metric", "final metric", f"over {standings.baseline}"]
    rows = []
    for envelope in standings.envelopes:
        matchup = standings.over_baseline(envelope.entry, envelope.workload)
        ratios = speedups_by_budget(envelope, matchup.rival) if matchup else []
        losses = envelope.values("losses")
        metrics = envelope.values("metrics")
        for index, budget in enumerate(envelope.budgets):
            seeds = len(envelope.seeds)
            failed = np.isnan(losses[:, index]).sum()
            rows.append(
                [
                    envelope.workload,
                    _name_with_note(envelope),
                    envelope.mode,
                    f"{budget.steps:,}",
                    f"{budget.examples:,}",
                    str(budget.tuning_trials),
                    f"{seeds} ({failed} failed)" if failed else str(seeds),
                    _mean_text(losses[:, index]),
                    envelope.metric,
                    _mean_text(metrics[:, index]),
                    ratio_text(ratios[index]) if ratios else _MISSING,
                ]
            )
    return Table(header=header, rows=rows)


def _name_with_note(envelope: Envelope) -> str:
    return f"{envelope.entry} ({envelope.note})" if envelope.note else envelope.entry


def _mean_text(values: np.ndarray) -> str:
    mean, margin = mean_with_margin(values)
    if not math.isfinite(mean):
        return _MISSING
    if not math.isfinite(margin):
        return f"{mean:#.4g}"
    return f"{mean:#.4g} ({mean - margin:#.4g} to {mean + margin:#.4g})"


def _configurations_table(standings: Standings) -> Table:
    rows = []
    for envelope in standings.envelopes:
        for budget in envelope.budgets:
            settings = [
                f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
                for name, value in budget.hparams.items()
            ]
            rows.append(
                [
                    envelope.workload,
                    _name_with_note(envelope),
                    envelope.mode,
                    f"{budget.steps:,}",
                    ", ".join(settings) or "defaults",
                    ", ".join(budget.edges) or _MISSING,
                ]
            )
    header = ["workload", "entry", "mode", "steps", "configuration", "at the edge of its range"]
    return Table(header=header, rows=rows)


def legend_notes(standings: Standings) -> list[str]:
    """Returns what a speed-up compares, and what the marks beside it mean."""
    notes = [
        "A speed-up is the number of training examples that the rival needs, divided by the number "
        "that the entry needs, for the same final validation loss. It does not count the time that "
        "a step takes. In brackets is its 95% interval over the seeds."
    ]
    if any(m.by_loss.is_open for pair in standings.pairs.values() for m in pair.matchups.values()):
        notes.append(
            "Nothing is extrapolated. Where two entries' losses do not overlap, the speed-up is a "
            "bound (> or <). Where the noise reaches beyond the measured budgets, its interval is "
            "open. A mean marked † takes these at the limit of what was measured."
        )
    if any(envelope.failed_runs for envelope in standings.envelopes):
        notes.append(
            "A speed-up marked * includes runs that diverged or crashed. Each counts as the worst "
            "finished run of either entry on that workload. Final losses are of finished runs only."
        )
    return notes


def race_notes(standings: Standings) -> list[str]:
    """Returns what a reader of the tables must know, in plain sentences."""
    notes = legend_notes(standings)
    for rival, entry in itertools.combinations(standings.entries, 2):
        if pair := standings.pairs.get((entry, rival)):
            notes += _notes_on_pair(pair, name=f"{entry} over {rival}")
    for envelope in standings.envelopes:
        notes += _notes_on_runs(envelope)
    for entry in standings.entries:
        notes += _notes_on_entry(standings.envelopes_of(entry))
    return notes


def _notes_on_pair(pair: HeadToHead, *, name: str) -> Iterator[str]:
    for workload, matchup in pair.matchups.items():
        if matchup.disagrees and matchup.by_metric:
            yield (
                f"On {workload}, the loss and the metric disagree about {name}: "
                f"{ratio_text(matchup.by_loss)} by the loss, but "
                f"{ratio_text(matchup.by_metric)} by {matchup.entry.metric}."
            )
        by_budget = speedups_by_budget(matchup.entry, matchup.rival)
        is_ahead = any(r.ratio > _CLEAR_LEAD and r.bound != "<" for r in by_budget)
        is_behind = any(r.ratio < 1 / _CLEAR_LEAD and r.bound != ">" for r in by_budget)
        if is_ahead and is_behind:
            yield (
                f"On {workload}, the lead changes with the budget. From the smallest to the "
                f"largest, the speed-up of {name} is {_listed([ratio_text(r) for r in by_budget])}."
            )
    bounds = [w for w, matchup in pair.matchups.items() if matchup.by_loss.bound]
    noisy = [w for w, m in pair.matchups.items() if m.by_loss.is_open and w not in bounds]
    closed = [matchup for matchup in pair.matchups.values() if not matchup.by_loss.is_open]
    limits = [f"is only a bound on {_listed(bounds)}"] if bounds else []
    limits += [f"has an open interval on {_listed(noisy)}"] if noisy else []
    if not limits:
        return
    note = f"The speed-up of {name} {', and '.join(limits)}."
    if len(closed) > 1:
        mean = geometric_mean(
            [matchup.by_loss for matchup in closed],
            families=[matchup.entry.family for matchup in closed],
        )
        note += f" Its mean over the other {len(closed)} workloads is {ratio_text(mean)}."
    yield note


def _notes_on_runs(envelope: Envelope) -> Iterator[str]:
    where = f"On {envelope.workload}, {envelope.entry}"
    losses = envelope.values("losses")
    failures = [
        f"{count} of {len(envelope.seeds)} runs of {budget.steps:,} steps"
        for budget, count in zip(envelope.budgets, np.isnan(losses).sum(axis=0), strict=True)
        if count
    ]
    if failures:
        yield f"{where} diverged or crashed in {_listed(failures)}."
    means = [mean_with_margin(column)[0] for column in losses.T]
    if any(earlier <= means[-1] for earlier in means[:-1]):
        yield (
            f"{where} does no better with its largest budget than with a smaller one. Its curve is "
            "taken as flat from its best budget on, and a lower loss may lie between two budgets."
        )
    if edges := list(dict.fromkeys(name for b in envelope.budgets for name in b.edges)):
        yield (
            f"{where} has a winner at the edge of what was tried for {_listed(edges)}, "
            "so a wider search might do better."
        )


def _notes_on_entry(envelopes: Sequence[Envelope]) -> Iterator[str]:
    by_caveat = collections.defaultdict(list)
    for envelope in envelopes:
        if envelope.mode == "untuned":
            by_caveat["was not tuned"].append(envelope.workload)
        if envelope.mode == "anytime":
            by_caveat["is one run for each seed, read at every budget"].append(envelope.workload)
        if len(envelope.seeds) < 2:
            by_caveat["has one seed, which gives no interval"].append(envelope.workload)
        if envelope.note:
            by_caveat[f'has the note "{envelope.note}"'].append(envelope.workload)
    for caveat, workloads in by_caveat.items():
        start = "The" if len(workloads) == len(envelopes) else f"On {_listed(workloads)}, the"
        yield f"{start} entry {envelopes[0].entry} {caveat}."


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
