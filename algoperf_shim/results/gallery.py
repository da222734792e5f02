"""Chooses what a report shows: its charts and tables, each under the name of its file."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from . import step_logs, summary
from .bands import Curve, band_of
from .charts import Panel, curve_chart, grid_chart, profile_chart
from .hparam_chart import hparam_chart
from .layer_chart import layer_chart
from .logs import Logs, Trial
from .marks import legend_label
from .pictures import Chart
from .scoring import TAUS, Scores
from .step_logs import Fault
from .targets import Target, base_of
from .tuned_hparams import searches
from .typeset import Table

# Each chart takes a part of a second to draw, so a large pool needs limits.
_MOST_CURVES, _MOST_HPARAMS, _MOST_FAULTY = 12, 12, 2


class Section(NamedTuple):
    """A section holds a report's charts and tables for one workload."""

    workload: str
    target: Target
    curves: list[Chart]
    hparam_charts: list[Chart]
    maps: dict[str, list[Chart]]  # By the trial that they show.
    left_out: list[str]
    faults: Table
    trials: Table


@dataclasses.dataclass
class Gallery:
    """A gallery holds the charts and tables of a report."""

    logs: Logs
    scores: Scores
    names: list[str]  # The submissions to show, best first.
    baseline: str | None
    sections: list[Section] = dataclasses.field(init=False)
    tables: dict[str, Table] = dataclasses.field(init=False)
    notes: dict[str, str] = dataclasses.field(init=False)  # What stands under some tables.
    _stems: set[str] = dataclasses.field(default_factory=set)
    _validation: dict[str, Panel] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.tables = {"scores": summary.leaderboard(self.scores, self.names)}
        self.tables["seeds"] = summary.spread_table(self.scores, self.names)
        self.notes = dict.fromkeys(("scores", "seeds"), self.scores.why_steps)
        if self.baseline:
            self.notes["speedups"] = summary.speedup_basis(self.scores, self.baseline, self.names)
            self.tables["speedups"] = summary.speedup_list(self.scores, self.baseline, self.names)
        self.sections = [self._section(workload) for workload in self.scores.workloads]
        for section in self.sections:
            for kind, table in (("trials", section.trials), ("faults", section.faults)):
                if table.rows:
                    self.tables[self._stem(section.workload, kind)] = table

    @property
    def legend(self) -> list[str]:
        """Returns each shown submission's label, best first."""
        return list(map(self._label, self.names))

    def _label(self, name: str) -> str:
        return legend_label(
            name,
            is_incomplete=name in self.scores.incomplete,
            is_tuned_on_other_code=name in self.scores.tuned_on_other_code,
        )

    def _numbers(self, panels: Mapping[str, Panel]) -> list[dict[str, Any]]:
        return [
            {"workload": title, "submission": self.names[rank], panel.x_label: x, panel.y_label: y}
            for title, panel in panels.items()
            for rank, band in panel.bands.items()
            for x, y in zip(*band.median, strict=True)
        ]

    def _curve_chart(self, workload: str, name: str, panel: Panel) -> Chart:
        numbers = partial(self._numbers, {workload: panel})
        return Chart(self._stem(workload, name), workload, partial(curve_chart, panel), numbers)

    @property
    def profile(self) -> Chart:
        """Returns the chart of the performance profiles."""
        profiles = self.scores.profiles()
        scores = self.scores
        shown = [profiles[name] for name in self.names]
        rows = [
            {"submission": name, "tau": tau, "share": fraction}
            for name in self.names
            for tau, fraction in zip(TAUS, profiles[name], strict=True)
        ]
        count = sum(base_of(workload) not in scores.workloads for workload in scores.workloads)
        return Chart("profile", "", partial(profile_chart, shown, count, scores.by), rows.copy)

    def charts(self) -> Iterator[Chart]:
        """Yields the page's charts, and one that gathers every workload's validation curves."""
        yield self.profile
        if len(self._validation) > 1:
            yield Chart(
                "validation",
                "",
                partial(grid_chart, self._validation),
                partial(self._numbers, self._validation),
            )
        else:
            yield self.sections[0].curves[0]._replace(name="validation")
        for section in self.sections:
            yield from section.curves + section.hparam_charts
            for maps in section.maps.values():
                yield from maps

    def _stem(self, *parts: str) -> str:
        """Returns a new file stem that is safe in a shell and in LaTeX, and unique in any case."""
        words = (re.sub(r"[^a-z0-9]+", "_", part.lower()).strip("_")[:40] for part in parts)
        stem = wanted = "-".join(word or "x" for word in words)
        count = 1
        while stem in self._stems:
            stem = f"{wanted}-{(count := count + 1)}"
        self._stems.add(stem)
        return stem

    def _section(self, workload: str) -> Section:
        trials = [t for t in self.logs.trials if t.workload == workload]
        trials = [trial for trial in trials if trial.submission in self.names]
        faults = {trial.folder: step_logs.faults(self.logs, trial) for trial in trials}
        left_out: list[str] = []
        target = self.logs.targets[workload]
        return Section(
            workload=workload,
            target=target,
            curves=self._curves(workload, left_out),
            hparam_charts=self._hparam_charts(workload, trials, left_out),
            maps=self._maps(workload, trials, faults),
            left_out=left_out,
            faults=summary.marked(summary.fault_table(trials, faults), self.scores),
            trials=summary.marked(
                summary.trial_table(self.logs, trials, target.metric), self.scores
            ),
        )

    def _best(self, submission: str, workload: str) -> list[Trial]:
        """Returns each study's best trial, ordered by how soon it reached the target."""
        trials = self.scores.best.get((submission, workload), {}).values()
        return sorted(trials, key=lambda trial: trial.to_target(self.scores.by))

    def _curves(self, workload: str, left_out: list[str]) -> list[Chart]:
        target, by = self.logs.targets[workload], self.scores.by
        validation = {}
        logged: dict[str, dict[int, list[Curve]]] = collections.defaultdict(dict)
        for rank, name in enumerate(self.names):
            curves = []
            for trial in self._best(name, workload):
                x = [getattr(evaluation, by) for evaluation in trial.evaluations]
                y = [evaluation.value for evaluation in trial.evaluations]
                if (broken := trial.divergence_index()) is not None:
                    y[broken:] = [math.nan] * len(y[broken:])
                curves.append(Curve(x, y, trial.hit() is not None))
                for label, curve in step_logs.scalars(self.logs, trial).items():
                    logged[label].setdefault(rank, []).append(curve)
            if curves:
                validation[rank] = band_of(curves, target.higher_is_better)
        self._validation[workload] = Panel(
            bands=validation,
            x_label=self.scores.unit,
            y_label=f"validation {target.metric}",
            target=target.value if target.is_set else None,
            higher_is_better=target.higher_is_better,
        )
        charts = [self._curve_chart(workload, "validation", self._validation[workload])]
        usual = [step_logs.TRAINING_LOSS, *step_logs.SCALARS.values()]
        labels = [label for label in usual if label in logged] + sorted(logged.keys() - set(usual))
        left_out += labels[_MOST_CURVES:]
        for label in labels[:_MOST_CURVES]:
            bands = {rank: band_of(curves) for rank, curves in logged[label].items()}
            charts.append(self._curve_chart(workload, label, Panel(bands, "steps", label)))
        return charts

    def _hparam_charts(
        self, workload: str, trials: Sequence[Trial], left_out: list[str]
    ) -> list[Chart]:
        found, unit = searches(self.logs, trials, self.scores.by)
        counts = collections.Counter(
            hparam for search in found.values() for hparam in search.hparam_names
        )
        hparam_names = [hparam for hparam, _ in counts.most_common()]
        left_out += hparam_names[_MOST_HPARAMS:]
        charts = []
        target = self.logs.targets[workload]
        for hparam in hparam_names[:_MOST_HPARAMS]:
            tuned = {
                self.names.index(name): s for name, s in found.items() if hparam in s.hparam_names
            }
            draw = partial(hparam_chart, tuned, hparam, unit, target)
            rows = [
                {
                    "submission": self.names[rank],
                    hparam: r.configuration.get(hparam),
                    unit: r.to_target,
                    "shortfall": r.shortfall if target.is_set else math.nan,
                    f"best {target.metric}": target.value_at(r.shortfall),
                }
                for rank, search in tuned.items()
                for r in search.results
            ]
            charts.append(Chart(self._stem(workload, "against", hparam), workload, draw, rows.copy))
        return charts

    def _maps(
        self, workload: str, trials: Sequence[Trial], faults: dict[Path, list[Fault]]
    ) -> dict[str, list[Chart]]:
        """Returns the layer charts of each submission's first faulty trials and its median one."""
        maps = {}
        for name in self.names:
            own = [t for t in trials if t.submission == name and step_logs.has_layers(t)]
            wrong = [trial for trial in own if faults[trial.folder] or trial.diverged()]
            best = [trial for trial in self._best(name, workload) if trial in own] or own
            chosen = wrong[:_MOST_FAULTY] + best[(len(best) - 1) // 2 :][:1]
            for trial in {trial.folder: trial for trial in chosen}.values():
                if layers := step_logs.layers(self.logs, trial):
                    where = (trial.study, f"trial_{trial.number}")
                    title = f"{self._label(name)} on {workload}, {', '.join(where)}"
                    maps[title] = [
                        Chart(
                            self._stem(workload, "layers", name, *where, quantity),
                            title,
                            partial(layer_chart, layers, quantity, faults[trial.folder]),
                            partial(layers.rows, quantity, submission=name),
                        )
                        for quantity in layers.values
                    ]
        return maps
