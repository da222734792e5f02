"""Scores as rows of text for a person, and as CSV files."""

import math
from pathlib import Path

from .scoring import ALL_WORKLOADS, Scores, Speedup
from .tables import write_csv

Rows = tuple[list[str], list[list[str]]]  # The header, then the rest.


def amount(value: float, by: str) -> str:
    if not math.isfinite(value):
        return "-"
    return f"{value:,.0f}" if by == "steps" or value >= 1000 else f"{value:.1f}"


def leaderboard(scores: Scores) -> Rows:
    rows = []
    for submission, score in scores.ranking().items():
        times = [scores.time(submission, workload) for workload in scores.workloads]
        reached = f"{sum(map(math.isfinite, times))}/{len(times)}"
        rows.append([submission, f"{score:.4f}", reached, *(amount(t, scores.by) for t in times)])
    return ["submission", "score", "targets", *scores.workloads], rows


def speedup_table(scores: Scores, baseline: str) -> Rows:
    def text(speedup: Speedup | None) -> str:
        if speedup is None:
            return "-"
        spread = f" ({speedup.low:.2f} to {speedup.high:.2f})" if speedup.low < speedup.high else ""
        return f"{speedup.ratio:.2f}×{spread}"

    rows = []
    for submission in scores.ranking():
        found = scores.speedups(submission, baseline)
        count = found[ALL_WORKLOADS].workloads if found else 0
        cells = [text(found.get(column)) for column in (ALL_WORKLOADS, *scores.workloads)]
        rows.append([submission, cells[0], str(count), *cells[1:]])
    return ["submission", ALL_WORKLOADS, "over", *scores.workloads], rows


def write_tables(scores: Scores, baseline: str | None, folder: Path) -> None:
    ranking = scores.ranking()
    speedups = [
        (submission, baseline, workload, *speedup)
        for submission in ranking
        for workload, speedup in (scores.speedups(submission, baseline) if baseline else {}).items()
    ]
    folder.mkdir(parents=True, exist_ok=True)
    write_csv(folder / "scores.csv", ("submission", "score"), ranking.items())
    times = ((s, *(scores.time(s, workload) for workload in scores.workloads)) for s in ranking)
    write_csv(folder / f"{scores.by}_to_targets.csv", ("submission", *scores.workloads), times)
    if baseline:
        header = ("submission", "baseline", "workload", "speedup", "low", "high", "workloads")
        write_csv(folder / "speedups.csv", header, speedups)
