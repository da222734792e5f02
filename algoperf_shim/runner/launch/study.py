"""A study: trials for each submission, workload and seed, in the official layout."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ... import spec
from ...errors import ShimError
from ..plan.job import check_batch_size, rescaled
from ..plan.loading import load_submission
from ..plan.options import Options
from ..plan.run_configs import RunConfig
from ..plan.tuning import adapt_to_workload, trial_configurations
from ..store import identity as store
from ..store import records
from ..store.folders import claim
from ..store.identity import Identity
from ..store.labels import Place, TrialGroup
from ..store.reservations import ALL_WORKLOADS, reserved
from .launchers import Runner
from .released import Candidate, adopt
from .subjects import LoadedWorkload, Subject, Subjects
from .tasks import Ended, Listed, Planned, Results, Task


class Cell(NamedTuple):
    """A cell holds the trials of one label, workload and seed. Their folder is chosen later."""

    label: str
    loaded: LoadedWorkload
    subject: Subject
    options: Options
    trials: list[Planned]


class CellResult(NamedTuple):
    """The result of a cell holds its place and the trials that have ended."""

    cell: Cell
    place: Place
    ended: list[Ended]


def plan(
    run_configs: Mapping[str, RunConfig],
    workloads: Mapping[str, LoadedWorkload],
    seeds: Iterable[int],
    max_steps_factor: float,
    shared: Options,
    subjects: Subjects | None = None,
) -> list[Cell]:
    """Returns the checked cells of a study, without running or writing anything.

    The submissions alternate, so that a drift in the machine's speed affects all alike.
    """
    if not run_configs:
        raise ShimError("There is nothing to run. Name at least one submission.")
    is_external = shared.tuning_search_space or shared.tuning_ruleset != "self"
    if is_external and all(run_config.is_configured for run_config in run_configs.values()):
        raise ShimError(
            "What is already tuned runs one trial. Remove the flags of external tuning."
        )
    for run_config in run_configs.values():
        run_config.check_workloads(workloads)
    subjects = subjects or Subjects()
    cells = []
    for seed, (name, loaded), label in itertools.product(seeds, workloads.items(), run_configs):
        run_config, workload = run_configs[label], loaded.workload
        options = shared.but(workload=loaded.source, rng_seed=seed)
        options = in_examples(run_config.options(options, name, workload), name, workload)
        steps = max(int(max_steps_factor * (options.step_hint or workload.step_hint)), 1)
        options.max_global_steps = shared.max_global_steps or steps
        submission = subjects.submission(run_config.source)
        subject = subjects.of(run_config.source, loaded)
        trials: list[Planned] = []
        for given in trial_configurations(options, submission).values():
            configuration = adapt_to_workload(given, options, submission, workload)
            identity = store.identity_of(subject.version, submission, options, configuration)
            duplicate_index = sum(trial.identity == identity for trial in trials)
            trials.append(
                Planned(
                    "", Path(), options, configuration, identity, duplicate_index=duplicate_index
                )
            )
        cells.append(Cell(label, loaded, subject, options, trials))
    return cells


def in_examples(options: Options, name: str, workload: spec.Workload) -> Options:
    """Returns the options with steps rescaled, so that any batch size reads as many examples."""
    usual = load_submission(options.submission_path).batch_size(name, workload)
    if not (size := options.batch_size):
        return options.but(batch_size=usual)
    check_batch_size(size, workload)
    steps = {"step_hint": options.step_hint or workload.step_hint}
    if not (options.eval_period_steps or options.eval_period_sec):
        steps["eval_period_steps"] = getattr(workload, "eval_period_steps", 0)
    return options.but(**{key: rescaled(n, usual, size) for key, n in steps.items() if n})


def run(cells: Sequence[Cell], root: Path, runner: Runner) -> tuple[list[CellResult], list[str]]:
    """Runs the trials that `root` lacks, and returns the results and any tasks' errors."""
    candidates = {
        (cell.label, cell.loaded.name): Candidate(
            cell.label, cell.loaded, cell.subject, cell.options
        )
        for cell in cells
    }
    earlier_names = adopt(root, candidates.values(), runner)
    wanted = [
        TrialGroup(
            label=cell.label,
            workload=cell.loaded.name,
            identity=cell.trials[0].identity,
            max_steps=cell.options.max_global_steps,
            has_one_configuration=cell.options.tuning_ruleset == "self",
            earlier_names=earlier_names.get(cell.loaded.name, ()),
        )
        for cell in cells
    ]
    with reserved(root, wanted) as places:
        placed = [_placed(cell, places[one], root) for cell, one in zip(cells, wanted, strict=True)]
        _copy_from_other_labels([trial for cell in placed for trial in cell.trials], root)
        task_errors = runner(_tasks(placed, runner.slots))
        results = Results()
        found = []
        for cell, one in zip(placed, wanted, strict=True):
            ended = list(filter(None, map(results.find, cell.trials)))
            for folder in (x.folder for x in ended if (x.folder / "flags_0.json").exists()):
                records.write_tuning(folder, cell.options)
            found.append(CellResult(cell, places[one], ended))
    return found, task_errors


def _placed(cell: Cell, place: Place, root: Path) -> Cell:
    options = cell.options.but(experiment_name=f"{place.label}/study_{place.study}")
    title = f"{place.label} on {place.workload}, study {place.study}"
    trials = [
        dataclasses.replace(trial, title=title, folder=place.folder(root), options=options)
        for trial in cell.trials
    ]
    return cell._replace(options=options, trials=trials)


def _copy_from_other_labels(trials: Sequence[Planned], root: Path) -> None:
    """Copies the result of each trial that has already finished under another label."""
    twins: dict[Identity | None, list[store.Stored]] = collections.defaultdict(list)
    for stored in store.stored_in(root, ALL_WORKLOADS):
        if stored.is_result:
            twins[stored.identity].append(stored)
    results = Results()
    for trial in trials:
        twin = next(filter(trial.is_served_by, twins[trial.identity]), None)
        if twin and not results.find(trial):
            with claim(trial.folder, resume=True, overwrite=False, wait=True):
                begun = sum(x.identity == trial.identity for x in store.stored_in(trial.folder))
                if begun <= trial.duplicate_index:
                    store.copy_result(twin.folder, store.free_folder(trial.folder))


def _tasks(cells: Sequence[Cell], slots: int) -> list[Task]:
    """Groups cells into tasks. Untimed trials share a process, and so its compiled programs."""
    groups: dict[object, list[Cell]] = collections.defaultdict(list)
    for number, cell in enumerate(cells):
        shared = cell.subject.submission, cell.subject.workload
        groups[number if cell.options.timed else shared].append(cell)
    parts = math.ceil(slots / len(groups))
    tasks = []
    for group in groups.values():
        for first in range(min(parts, len(group))):
            trials = [trial for cell in group[first::parts] for trial in cell.trials]
            tasks.append(Task(group[0].subject, Listed(trials)))
    return tasks
