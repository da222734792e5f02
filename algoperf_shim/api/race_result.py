"""The result of `race`: its speed-ups as rows, tables, figures and a page."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import ShimError
from ..results.envelopes import (
    BudgetRatio,
    Envelope,
    HeadToHead,
    Matchup,
    Standings,
    speedups_by_budget,
)
from ..results.race_tables import legend_notes, race_notes, race_tables
from ..results.speedups import ALL_WORKLOADS
from ..results.templates import template_environment
from ..results.typeset import Table
from .frames import PathLike, Plot, Rows, listed
from .judging import TABLES, write_file

if TYPE_CHECKING:
    from ..results.race_charts import RaceChart

_TABLES_OF_SPEEDUPS = ("speedups", "rivals")


@dataclasses.dataclass(frozen=True)
class Race(Rows):
    """The result of `race` has a row for each entry, rival and workload, and for each mean."""

    envelopes: list[Envelope] = dataclasses.field(repr=False)
    baseline: str
    folder: Path  # Where the race's trials are.
    tables: dict[str, Table] = dataclasses.field(repr=False)
    notes: list[str] = dataclasses.field(repr=False)
    standings: Standings = dataclasses.field(repr=False, compare=False)

    @functools.cached_property
    def _charts(self) -> dict[str, "RaceChart"]:
        from ..results.race_charts import race_charts  # Matplotlib is slow to import.

        return race_charts(self.standings)

    @property
    def charts(self) -> list[str]:
        """Returns the names of the charts."""
        return list(self._charts)

    def plot(self, name: str = "loss_against_budget") -> Plot:
        """Returns one of the `charts`."""
        from ..results.pictures import finished

        if (found := self._charts.get(name)) is None:
            raise ShimError(f"There is no chart {name!r}. The charts are {', '.join(self.charts)}.")
        return Plot(
            figure=finished(found.chart, found.legend),
            numbers=Rows(found.chart.numbers()).to_frame(),
        )

    def save(self, folder: PathLike, formats: Sequence[str] = ("pdf", "png", "tex", "md")) -> int:
        """Writes every chart and table, race.csv and notes.txt. Returns the number of files."""
        from ..results.pictures import FORMATS, standalone

        formats = listed(formats)
        known = [*FORMATS, *TABLES]
        for kind in formats:
            if kind not in known:
                raise ShimError(f"There is no format {kind!r}. The formats are {', '.join(known)}.")
        files = {"notes.txt": "".join(f"{note}\n" for note in self.notes).encode(errors="replace")}
        for kind in TABLES.keys() & formats:
            for name, table in self.tables.items():
                note = " ".join(legend_notes(self.standings)) if name in _TABLES_OF_SPEEDUPS else ""
                files[f"{name}.{kind}"] = TABLES[kind](table, note=note).encode()
        if kinds := [kind for kind in formats if kind in FORMATS]:
            for name, found in self._charts.items():
                for kind, content in standalone(found.chart, found.legend, kinds).items():
                    files[f"{name}.{kind}"] = content
        for name, content in files.items():
            write_file(Path(folder, name), content)
        self.to_csv(Path(folder, "race.csv"))
        return len(files) + 1

    def write_page(self, path: PathLike) -> None:
        """Writes all tables, notes and charts as one self-contained HTML page."""
        from ..results.pictures import finished, inline

        charts = []
        for name, found in self._charts.items():
            draw = functools.partial(finished, found.chart, found.legend)
            svg = inline(found.chart._replace(draw=draw))
            charts.append({"name": name, "caption": found.caption, "svg": svg})
        page = self._render("race.html", charts=charts)
        write_file(Path(path), page.encode(errors="replace"), "--output")

    def _repr_html_(self) -> str:
        """Returns the main table and the notes as HTML, for a notebook."""
        return self._render("race_summary.html", charts=[])

    def _render(self, name: str, *, charts: list[dict[str, str]]) -> str:
        template = template_environment().get_template(name)
        return template.render(
            title=f"AlgoPerf race: {self.folder.resolve().name}",
            baseline=self.baseline,
            tables=self.tables,
            notes=self.notes,
            charts=charts,
        )


def race_of(envelopes: Sequence[Envelope], baseline: str, folder: PathLike) -> Race:
    """Compares every entry with every other, from one envelope for each entry and workload."""
    entries = list(dict.fromkeys(envelope.entry for envelope in envelopes))
    if baseline not in entries:
        choices = ", ".join(entries) or "none"
        raise ShimError(f"The baseline {baseline!r} is not in the race. Its entries are {choices}.")
    counts = collections.Counter((envelope.entry, envelope.workload) for envelope in envelopes)
    for (entry, workload), count in counts.items():
        if count > 1:
            raise ShimError(
                f"{entry} is entered twice on {workload}. Give each entry its own name."
            )

    standings = Standings(envelopes, baseline=baseline)
    rows = []
    for (entry, rival), pair in standings.pairs.items():
        names = {"entry": entry, "rival": rival}
        rows += [names | _workload_row(matchup) for matchup in pair.matchups.values()]
        rows.append(names | _mean_row(pair))
    return Race(
        rows=rows,
        envelopes=list(envelopes),
        baseline=baseline,
        folder=Path(folder).expanduser(),
        tables=race_tables(standings),
        notes=race_notes(standings),
        standings=standings,
    )


def _ratio_columns(ratio: BudgetRatio | None, *, prefix: str = "") -> dict[str, Any]:
    return {
        f"{prefix}speedup": ratio.ratio if ratio else None,
        f"{prefix}bound": ratio.bound if ratio else "",
        f"{prefix}interval_low": ratio.low if ratio else None,
        f"{prefix}interval_high": ratio.high if ratio else None,
        f"{prefix}verdict": ratio.verdict if ratio else "",
    }


def _workload_row(matchup: Matchup) -> dict[str, Any]:
    row = {
        "workload": matchup.entry.workload,
        "workloads": 1,
        **_ratio_columns(matchup.by_loss),
        "metric": matchup.entry.metric,
        **_ratio_columns(matchup.by_metric, prefix="metric_"),
        "notes": "; ".join(_caveats(matchup)),
    }
    for index, ratio in enumerate(speedups_by_budget(matchup.entry, matchup.rival)):
        row[f"budget_{index + 1}_examples"] = matchup.entry.budgets[index].examples
        row[f"budget_{index + 1}_speedup"] = ratio.ratio
        row[f"budget_{index + 1}_bound"] = ratio.bound
    return row


def _mean_row(pair: HeadToHead) -> dict[str, Any]:
    matchups = pair.matchups.values()
    counts = collections.Counter(caveat for matchup in matchups for caveat in _caveats(matchup))
    return {
        "workload": ALL_WORKLOADS,
        "workloads": len(matchups),
        **_ratio_columns(pair.by_loss),
        "metric": "",
        **_ratio_columns(pair.by_metric, prefix="metric_"),
        "notes": "; ".join(f"{text} ({n} of {len(matchups)})" for text, n in counts.items()),
    }


def _caveats(matchup: Matchup) -> list[str]:
    caveats = []
    if matchup.by_loss.is_open:
        caveats.append("only a bound" if matchup.by_loss.bound else "open interval")
    if matchup.disagrees:
        caveats.append("the loss and the metric disagree")
    for side in (matchup.entry, matchup.rival):
        if side.mode != "tuned":
            caveats.append(f"{side.entry} is {side.mode}")
        if side.failed_runs:
            caveats.append(f"{side.entry} diverged or crashed")
        if any(budget.edges for budget in side.budgets):
            caveats.append(f"{side.entry} has a winner at the edge of its range")
        if side.note:
            caveats.append(f"{side.entry}: {side.note}")
    return caveats
