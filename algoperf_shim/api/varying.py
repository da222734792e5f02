"""The functions that vary a tuned configuration: `ablate` and `sensitivity`."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from functools import partial
from pathlib import Path
from typing import Any

from ..declaring import PathLike, option, takes
from ..errors import ShimError
from ..results.factor_chart import factor_chart, factor_legend
from ..results.pictures import Chart, finished, standalone
from ..runner.launch.subjects import LoadedWorkload, load_workloads
from ..runner.plan.accepting import SubmissionLike, Submissions, Workloads
from ..runner.plan.options import Options
from ..runner.plan.run_configs import RunConfig, resolved, run_configs_of
from ..runner.plan.settings_files import BASELINE
from .frames import Plot
from .judging import Comparison, comparison_of, write_file
from .running import SUBMISSION, SUBMISSIONS, WORKLOADS, SeededOptions, Study, run_study

_FOLDER = "experiments/variations"


def _options_of(given: SeededOptions) -> Options:
    """Returns options under which each trial takes its whole budget, untimed."""
    return Options.of(given, tuning_ruleset="self", stop_at_target=False, timed=False)


def _compared(done: Study, baseline: str | None) -> Comparison:
    only = {row["folder"] for row in done.rows}
    return comparison_of(done.folder, baseline and done.labels[baseline], only)


def _spelled(label: str, change: Mapping[str, Any]) -> str:
    words = (f"{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in change.items())
    return re.sub(r"[^\w=+.-]+", "_", f"{label}+{'+'.join(words)}")[:200]


def _resolved(options: Options, loaded: LoadedWorkload, run_config: RunConfig) -> object:
    own = run_config.options(options, loaded.name, loaded.workload)
    return resolved(own, loaded.name, loaded.workload) or own.hparams


@dataclasses.dataclass
class AblateArguments(SeededOptions):
    """These are the arguments of `ablate`."""

    submission: SubmissionLike = option("nadamw", SUBMISSION, flag=False)
    workloads: Workloads = option("suite", WORKLOADS)
    changes: Sequence[Mapping[str, Any]] = option(
        (),
        "Try each of these changes. From the shell, each is KEY=VALUE, or several of those with a "
        "semicolon between. In Python, each is a mapping.",
        flag="change",
    )
    _: KW_ONLY
    experiment_dir: PathLike = _FOLDER


@takes(AblateArguments)
def ablate(given: AblateArguments) -> Comparison:
    """Runs a configuration as it is and with each change, and compares their final results."""
    ((label, base),) = run_configs_of([given.submission], {}, {}).items()
    run_configs = {
        _spelled(label, change): dataclasses.replace(base, hparams=dict(change))
        for change in given.changes
    }
    if not given.changes or len(run_configs) < len(given.changes):
        raise ShimError("Give at least one change, and each only once.")
    options = _options_of(given)
    runner = given.runner(given.root)
    workloads = load_workloads(given.workloads, given.data_dir)
    unchanged = list(run_configs)
    for loaded in workloads.values():
        settings_of = partial(_resolved, options, loaded)
        plain = settings_of(base)
        if not (
            unchanged := [name for name in unchanged if settings_of(run_configs[name]) == plain]
        ):
            break
    if unchanged:
        raise ShimError(f"{unchanged[0]} is the unchanged optimizer: it has those values already.")
    done = run_study({label: base} | run_configs, workloads, given, options, runner)
    return _compared(done, baseline=label)


@dataclasses.dataclass(frozen=True)
class Sensitivity(Comparison):
    """The result of `sensitivity` is a comparison whose rows also have `optimizer` and `factor`."""

    key: str

    def _chart(self) -> tuple[Chart, list[str]]:
        names = list(dict.fromkeys(row["optimizer"] for row in self.rows))
        chart = Chart("sensitivity", "", partial(factor_chart, self.rows, names, self.key))
        return chart, factor_legend(self.rows, names)

    def plot(self) -> Plot:
        """Returns the chart of the final loss against the factor."""
        chart, legend = self._chart()
        return Plot(finished(chart, legend), self.to_frame())

    def write_chart(self, path: PathLike) -> None:
        """Saves the chart in the format of the path's suffix."""
        kind = Path(path).suffix[1:].lower()
        chart, legend = self._chart()
        write_file(Path(path), standalone(chart, legend, [kind])[kind])


@dataclasses.dataclass
class SensitivityArguments(SeededOptions):
    """These are the arguments of `sensitivity`."""

    submissions: Submissions = option(BASELINE, SUBMISSIONS)
    workloads: Workloads = option("suite", WORKLOADS)
    key: str = option("learning_rate", "Vary this hyperparameter.")
    factors: Sequence[float] = option(
        (0.25, 0.5, 1, 2, 4),
        "Multiply the hyperparameter by each of these factors. For a beta, such as a momentum's, "
        "they multiply 1 - beta.",
    )
    _: KW_ONLY
    experiment_dir: PathLike = _FOLDER


@takes(SensitivityArguments)
def sensitivity(given: SensitivityArguments) -> Sensitivity:
    """Runs each configuration for the whole budget, with one hyperparameter times each factor."""
    if not (given.factors and all(0 < factor < float("inf") for factor in given.factors)):
        raise ShimError("Give at least one factor, and only numbers above 0.")
    run_configs = dict[str, RunConfig]()
    cells = dict[str, dict[str, Any]]()
    for name, base in run_configs_of(given.submissions, {}, {}).items():
        for factor in given.factors:
            label = name if factor == 1 else _spelled(name, {given.key: f"x{factor:g}"})
            scaled = None if factor == 1 else (given.key, factor)
            run_configs[label] = dataclasses.replace(base, scaled=scaled)
            cells[label] = {"optimizer": name, "factor": factor}
    runner = given.runner(given.root)
    workloads = load_workloads(given.workloads, given.data_dir)
    done = run_study(run_configs, workloads, given, _options_of(given), runner)
    found = _compared(done, baseline=None)
    cells = {done.labels[label]: cell for label, cell in cells.items()}
    rows = [cells[row["submission"]] | row for row in found.rows]
    rows.sort(key=lambda row: (row["workload"], list(cells).index(row["submission"])))
    return Sensitivity(rows, found.table, given.key, problems=found.problems)
