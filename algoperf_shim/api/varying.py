"""The functions that vary a tuned point: `ablate` and `sensitivity`."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from .. import spec
from ..errors import ShimError
from ..results.factor_chart import factor_chart
from ..results.pictures import Chart, finished, standalone
from ..runner.launch.launchers import Launch
from ..runner.launch.study import load_workloads
from ..runner.plan.entrants import Entrant, entrants_of, resolved
from ..runner.plan.options import Options
from .frames import PathLike, Plot, listed
from .judging import Comparison, comparison_of, write_file
from .running import StudyKeys, run_study, study_options

FACTORS = (0.25, 0.5, 1, 2, 4)
_HERE = Launch()


def _compared(
    entrants: Mapping[str, Entrant],
    workloads: Sequence[str],
    num_studies: int,
    launch: Launch,
    options: Options,
    baseline: str | None,
) -> Comparison:
    if options.stop_at_target or options.tuning_ruleset != "self":
        raise ShimError(
            "This varies one point for the whole budget. Remove the flag that says otherwise."
        )
    options.stop_at_target = False
    done = run_study(entrants, workloads, num_studies, 1, launch, options)
    return comparison_of(done.folder, baseline, {row["folder"] for row in done.rows})


def _spelled(label: str, change: Mapping[str, Any]) -> str:
    words = (f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in change.items())
    return re.sub(r"[^\w=+.-]+", "_", f"{label}+{'+'.join(words)}")[:200]


def _resolved(options: Options, title: str, workload: spec.Workload, entrant: Entrant) -> object:
    own = entrant.options(options, title, workload)
    return resolved(own, title, workload) or own.hparams


def ablate(
    submission: PathLike,
    workloads: PathLike | Sequence[PathLike],
    changes: Sequence[Mapping[str, Any]],
    *,
    num_studies: int = 3,
    launch: Launch = _HERE,
    **keys: Unpack[StudyKeys],
) -> Comparison:
    """Runs a point as it is and with each change, for the whole budget, and compares them by seed.

    Args:
        submission: A settings file, or a submission at its self-tuning settings.
        workloads: Names, groups or .py files.
        changes: Each maps the keys that it changes to their new values.
        num_studies: With `launch` and `keys`, as in `study`.
    """
    ((label, base),) = entrants_of(listed(submission), {}, {}).items()
    options = study_options(keys, launch, "experiments/variations")
    entrants = {_spelled(label, x): dataclasses.replace(base, hparams=dict(x)) for x in changes}
    if not changes or len(entrants) < len(changes):
        raise ShimError("Give at least one change, and each only once.")
    loaded = load_workloads(listed(workloads), options.data_dir)
    unchanged = list(entrants)
    for title, (_, workload, _) in loaded.items():
        settings_of = partial(_resolved, options, title, workload)
        plain = settings_of(base)
        if not (unchanged := [name for name in unchanged if settings_of(entrants[name]) == plain]):
            break
    if unchanged:
        raise ShimError(f"{unchanged[0]} is the unchanged optimizer: it has those values already.")
    return _compared(
        {label: base} | entrants, listed(workloads), num_studies, launch, options, label
    )


@dataclasses.dataclass(frozen=True)
class Sensitivity(Comparison):
    """Its rows also have the `optimizer` and the `factor`."""

    key: str

    def _chart(self) -> tuple[Chart, list[str]]:
        names = list(dict.fromkeys(row["optimizer"] for row in self.rows))
        marked = {r["optimizer"] for r in self.rows if r["incomplete"]}
        chart = Chart("sensitivity", "", partial(factor_chart, self.rows, names, self.key))
        return chart, [name + " (incomplete)" * (name in marked) for name in names]

    def plot(self) -> Plot:
        return Plot(finished(*self._chart()), self.to_frame())

    def write_chart(self, path: PathLike) -> None:
        kind = Path(path).suffix[1:].lower()
        write_file(Path(path), standalone(*self._chart(), [kind])[kind])


def sensitivity(
    submissions: PathLike | Sequence[PathLike],
    workloads: PathLike | Sequence[PathLike],
    key: str = "learning_rate",
    factors: Sequence[float] = FACTORS,
    *,
    num_studies: int = 3,
    launch: Launch = _HERE,
    **keys: Unpack[StudyKeys],
) -> Sensitivity:
    """Runs each point for the whole budget, with one key times each factor.

    For a decay rate such as a momentum's, the factor is on its distance from 1. The other
    arguments are as in `study`.
    """
    if not (factors and all(0 < factor < float("inf") for factor in factors)):
        raise ShimError("Give at least one factor, and only numbers above 0.")
    entrants, cells = dict[str, Entrant](), dict[str, dict[str, Any]]()
    for name, base in entrants_of(listed(submissions), {}, {}).items():
        for factor in factors:
            label = name if factor == 1 else _spelled(name, {key: f"x{factor:g}"})
            entrants[label] = (
                base if factor == 1 else dataclasses.replace(base, scaled=(key, factor))
            )
            cells[label] = {"optimizer": name, "factor": factor}
    options = study_options(keys, launch, "experiments/variations")
    found = _compared(entrants, listed(workloads), num_studies, launch, options, None)
    rows = [cells[row["submission"]] | row for row in found.rows]
    rows.sort(key=lambda row: (row["workload"], list(cells).index(row["submission"])))
    return Sensitivity(rows, found.table, key)
