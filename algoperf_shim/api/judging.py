"""The functions that read logs: `score`, `compare` and `report`."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ..errors import ShimError
from ..files import atomic_write
from ..results import scoring, summary, typeset
from ..results.finals import finals
from ..results.finals_table import finals_table
from ..results.logs import Logs, read_logs
from ..results.problems import Problem
from ..results.speedups import speedups
from .frames import PathLike, Plot, Rows

if TYPE_CHECKING:
    from ..results.gallery import Gallery

By = Literal["time", "steps"]
TABLES = {"tex": typeset.latex, "md": typeset.markdown}


@dataclasses.dataclass(frozen=True)
class Scoring(Rows):
    """The result of `score` has a row for each submission and workload."""

    logs: Logs = dataclasses.field(repr=False)
    scores: scoring.Scores = dataclasses.field(repr=False)
    baseline: str | None

    def write(self, folder: PathLike) -> None:
        """Writes the scores, the times and the speed-ups as CSV files."""
        summary.write_tables(self.scores, self.baseline, Path(folder).expanduser())


def score(
    folder: PathLike,
    *,
    by: By | None = None,
    baseline: str | None = None,
    tuning_ruleset: str | None = None,
) -> Scoring:
    """Scores logs as the leaderboard does.

    Args:
        folder: It holds our logs, or the official runner's.
        by: What is counted up to each target. The default is the time if every trial was timed,
            and else the steps.
        baseline: The submission over which the speed-ups are taken.
        tuning_ruleset: It is needed only if the logs don't record one.
    """
    if by not in (None, "time", "steps"):
        raise ShimError(f'by is {by!r}. Give "time" or "steps".')
    logs = read_logs(Path(folder).expanduser())
    scores = scoring.score(logs, tuning_ruleset, by)
    rows = []
    for name, points in scores.ranking().items():
        gains = speedups(scores, name, baseline) if baseline else {}
        for workload in scores.workloads:
            times = list(scores.by_study(name, workload).values())
            gain = gains.get(workload)
            low, high = (gain and gain.interval) or (None, None)
            rows.append(
                {
                    "submission": name,
                    "workload": workload,
                    "score": points,
                    f"{scores.by}_to_target": scores.time(name, workload),
                    "seeds": len(times),
                    "least": min(times, default=None),
                    "most": max(times, default=None),
                    "speedup": gain and gain.ratio,
                    "interval_low": low,
                    "interval_high": high,
                    "compares": gain and gain.compares,
                    "tuning_trials": scores.tuning_trials(name, workload),
                    **summary.marks_of(scores, name, baseline),
                }
            )
    return Scoring(rows, logs, scores, baseline)


@dataclasses.dataclass(frozen=True)
class Comparison(Rows):
    """The result of `compare` has a row for each workload and submission."""

    table: typeset.Table = dataclasses.field(repr=False)
    problems: Sequence[Problem] = dataclasses.field(default=(), repr=False, kw_only=True)

    def write(self, folder: PathLike) -> None:
        """Writes finals.csv, and the same table for LaTeX and Markdown."""
        self.to_csv(Path(folder, "finals.csv"))
        for kind, spell in TABLES.items():
            write_file(Path(folder, f"finals.{kind}"), spell(self.table).encode())


def compare(folder: PathLike, *, baseline: str | None = None) -> Comparison:
    """Compares the final validation results at an equal budget, also with a baseline's."""
    return comparison_of(Path(folder).expanduser(), baseline)


def comparison_of(root: Path, baseline: str | None, only: Collection[str] = ()) -> Comparison:
    """Compares the trials below `root`, or those among them whose folders are in `only`."""
    logs = read_logs(root)
    logs.trials = [trial for trial in logs.trials if not only or str(trial.folder) in only]
    found = finals(scoring.score(logs, None, "steps"), baseline)
    problems = [
        problem
        for problem in logs.problems
        if not only or any((root / problem.subject).is_relative_to(folder) for folder in only)
    ]
    rows = [row._asdict() for row in found]
    return Comparison(rows, finals_table(found, baseline), problems=problems)


@dataclasses.dataclass(frozen=True)
class Report(Scoring):
    """The result of `report` holds the scores, with their charts and tables."""

    gallery: "Gallery" = dataclasses.field(repr=False)

    @property
    def charts(self) -> list[str]:
        """Returns the names of the charts."""
        return [chart.name for chart in self.gallery.charts()]

    def plot(self, name: str) -> Plot:
        """Returns one of the `charts`."""
        from ..results.pictures import finished

        for chart in (chart for chart in self.gallery.charts() if chart.name == name):
            rows = chart.numbers()
            if self.scores.tuned_on_other_code:
                rows = [row | {"note": self.scores.note(row["submission"])} for row in rows]
            return Plot(finished(chart, self.gallery.legend), Rows(rows).to_frame())
        raise ShimError(f"There is no chart {name!r}. The charts are {', '.join(self.charts)}.")

    def write_page(self, path: PathLike) -> None:
        """Writes the report as one self-contained HTML page."""
        from ..results.report import render

        write_file(Path(path), render(self.gallery).encode(errors="replace"), "--output")

    def write_chart(self, name: str, path: PathLike, flag: str = "path") -> None:
        """Saves one chart in the format of the path's suffix. An error names the path as `flag`."""
        from ..results.pictures import standalone

        kind = Path(path).suffix[1:].lower()
        chart = next(chart for chart in self.gallery.charts() if chart.name == name)
        write_file(Path(path), standalone(chart, self.gallery.legend, [kind])[kind], flag)

    def save(self, folder: PathLike, formats: Sequence[str] = ("pdf", "tex", "md")) -> int:
        """Writes every chart and table, and returns the number of files."""
        from ..results.pictures import standalone

        files: dict[str, bytes] = {}
        for kind in TABLES.keys() & formats:
            for name, table in self.gallery.tables.items():
                text = TABLES[kind](table, note=self.gallery.notes.get(name, ""))
                files[f"{name}.{kind}"] = text.encode()
        kinds = [kind for kind in formats if kind not in TABLES]
        for chart in self.gallery.charts() if kinds else ():
            drawn = standalone(chart, self.gallery.legend, kinds)
            files |= {f"{chart.name}.{kind}": content for kind, content in drawn.items()}
        for name, content in files.items():
            write_file(Path(folder, name), content)
        return len(files)


def report(
    folder: PathLike,
    *,
    by: By | None = None,
    baseline: str | None = None,
    tuning_ruleset: str | None = None,
    show: Sequence[str] | None = None,
) -> Report:
    """Scores logs as `score` does, and adds charts and tables.

    `show` limits those to some of the submissions.
    """
    from ..results.gallery import Gallery

    found = score(folder, by=by, baseline=baseline, tuning_ruleset=tuning_ruleset)
    for name in show or ():
        found.scores.require(name)
    names = [name for name in found.scores.ranking() if name in (show or [name])]
    gallery = Gallery(found.logs, found.scores, names, baseline)
    return Report(found.rows, found.logs, found.scores, baseline, gallery)


def write_file(path: Path, content: bytes, flag: str = "--output_dir") -> None:
    """Writes a file atomically, or raises a `ShimError` that asks for another `flag`."""
    try:
        (path := path.expanduser()).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(content)
    except OSError as error:
        raise ShimError(
            f"{path} can't be written: {error.strerror}. Choose another {flag}."
        ) from None
