"""Lets new trials join those of an earlier release, if the code still does what it did then.

Those trials do not say what they imported. So the longest one of each label and workload runs
again, and if its evaluations agree, it and the others beside it get today's identities.
"""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import ShimError
from ...files import read_json
from ...results.tables import STEP, read_columns
from ..plan.loading import load_submission
from ..plan.options import Options
from ..store import identity as store
from ..store.identity import Stored
from ..store.reservations import ALL_WORKLOADS
from .subjects import LoadedWorkload, Subject
from .tasks import Listed, Planned, Task

_FOLDER = ".replays"
_TOLERANCE = 1e-3  # Relative. Another machine or version of JAX rounds differently.
_FACTS = ("target_metric_name", "validation_target_value", "num_train_examples")

RunTasks = Callable[[Sequence[Task]], list[str]]


class Candidate(NamedTuple):
    """A candidate is the submission and workload that a command would run under a label."""

    label: str
    loaded: LoadedWorkload
    subject: Subject
    options: Options


def adopt(root: Path, candidates: Iterable[Candidate], run_tasks: RunTasks) -> dict[str, set[str]]:
    """Checks the trials of earlier releases in `root`, and gives today's identity to equal ones.

    It returns, for each workload, the names under which earlier releases ran it.
    """
    groups: dict[tuple[str, str], list[Stored]] = collections.defaultdict(list)
    for trial in store.stored_in(root, ALL_WORKLOADS):
        if _is_released(trial.folder):
            groups[trial.folder.parts[-4], trial.folder.parent.name[:-4]].append(trial)
    names: dict[str, set[str]] = collections.defaultdict(set)
    replays = []
    for candidate in candidates:
        for (label, name), trials in groups.items():
            if not _ran_on(candidate.loaded, name, trials[0]):
                continue
            versions = {trial.identity and trial.identity.version for trial in trials}
            digests = {version.workload for version in versions if version}
            if candidate.loaded.version.is_builtin or candidate.loaded.version.digest in digests:
                names[candidate.loaded.name].add(name)
            has_result = any(trial.is_result for trial in trials)
            if label == candidate.label and None in versions and has_result:
                replays += [(candidate, name, trials, task) for task in _replay(candidate, trials)]
    if replays:
        run_tasks([task for *_, task in replays])
    for candidate, name, trials, task in replays:
        if any(_agree(_longest(trials), ended.folder) for ended in task.status().ended):
            names[candidate.loaded.name].add(name)
            for trial in trials:
                _planned(candidate, trial).identity.write(trial.folder)
    return names


def _is_released(folder: Path) -> bool:
    return not (folder / "origin.json").exists() and (folder / "flags_0.json").exists()


def _ran_on(loaded: LoadedWorkload, name: str, trial: Stored) -> bool:
    """Returns whether a stored trial of an earlier release ran on this workload.

    Such a release named `FILE.py:NAME` by its file alone.
    """
    reference = read_json(trial.folder / "flags_0.json").get("workload")
    path = trial.folder / "meta_data_0.json"
    facts = read_json(path) if path.exists() else {}
    is_alike = all(facts.get(f"workload.{x}") == getattr(loaded.workload, x) for x in _FACTS)
    return is_alike and (name == loaded.name or reference == loaded.source)


def _longest(trials: Sequence[Stored]) -> Stored:
    results = (trial for trial in trials if trial.is_result)
    return max(results, key=lambda trial: trial.outcome.steps if trial.outcome else 0)


def _planned(candidate: Candidate, trial: Stored) -> Planned:
    """Returns a stored trial as today's code would plan it."""
    flags = read_json(trial.folder / "flags_0.json")
    path = trial.folder / "hparams.json"
    configuration = read_json(path) if path.exists() else None
    is_of_a_search = (trial.folder.parents[2] / "search.json").exists()
    options = Options.of(
        candidate.options,
        submission_path=candidate.subject.submission,
        workload=candidate.subject.workload,
        stop_at_target=False if is_of_a_search else flags.get("stop_at_target"),
        **{name: flags.get(name) for name in (*store.BUDGET, "rng_seed")},
    )
    submission = load_submission(candidate.subject.submission)
    identity = store.identity_of(candidate.subject.version, submission, options, configuration)
    return Planned("", trial.folder.parent, options, configuration, identity)


def _replay(candidate: Candidate, trials: Sequence[Stored]) -> list[Task]:
    """Returns the task that runs the longest trial again, unless today's code refuses a trial."""
    longest = _longest(trials)
    subject = candidate.subject
    assert longest.outcome is not None
    try:
        planned = {trial.folder: _planned(candidate, trial) for trial in trials}[longest.folder]
    except ShimError:
        return []
    options = planned.options.but(
        max_global_steps=longest.outcome.steps, stop_at_target=False, timed=False, use_wandb=False
    )
    submission = load_submission(subject.submission)
    root = longest.folder.parents[3]
    again = Planned(
        title=f"{candidate.label} on {candidate.loaded.name}, to check an earlier release's result",
        folder=root / _FOLDER / longest.folder.parent.relative_to(root),
        options=options,
        configuration=planned.configuration,
        identity=store.identity_of(subject.version, submission, options, planned.configuration),
    )
    return [Task(subject, Listed([again]))]


def _agree(released: Stored, replayed: Path) -> bool:
    """Returns whether two trials end at one step, and agree at each step that both evaluated."""
    metric = read_json(released.folder / "meta_data_0.json")["workload.target_metric_name"]
    for column in dict.fromkeys((f"validation/{metric}", "validation/loss")):
        logs = (
            read_columns(folder / "eval_measurements.csv", (STEP, column), lambda problem: None)
            for folder in (released.folder, replayed)
        )
        old, new = (dict(zip(log.get(STEP, ()), log.get(column, ()), strict=False)) for log in logs)
        if max(old, default=0) != max(new, default=0) or not all(
            math.isclose(old[step], new[step], rel_tol=_TOLERANCE)
            for step in old.keys() & new.keys()
        ):
            return False
    return True
