"""A study's plan: one task for each submission, workload and seed, in the official layout."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ... import spec
from ...errors import ShimError
from ...workloads import expanded, load_workload, prepare_data, workload_name
from ..plan.entrants import Entrant
from ..plan.job import Job, budget_of, check_batch_size, make_job, rescaled
from ..plan.loading import load_submission
from ..plan.options import Options
from ..plan.presets import BASELINE, is_preset, read_preset
from ..plan.tuning import suited, trial_points
from ..store import identity as store
from ..store.folders import claim
from ..store.identity import Planned, Stored
from ..store.versions import Version, version_of, workload_digest
from ..trial.compiles import forget_compiles
from ..trial.loop import OnStep
from ..trial.progress import Outcome
from .experiment import crash_recorded, is_finished, record_crash, run_trial

_ANOTHER_LABEL = "Give these a folder of their own, with --submissions=LABEL=NAME, or remove it."


class Loaded(NamedTuple):
    reference: str  # It loads the workload again.
    workload: spec.Workload
    digest: str


@dataclasses.dataclass(frozen=True)
class StudyTask:
    """The trials of one folder, by their numbers. They share a process."""

    title: str
    folder: Path
    trials: dict[int, Planned]
    options: Options
    version: Version
    budget: float  # Each trial's, in seconds.

    @property
    def expected_trials(self) -> int:
        return len(self.trials)

    def outcomes(self) -> dict[int, Outcome]:
        """Of the trials that need not run again."""
        found = {n: store.read_outcome(self.folder / f"trial_{n}") for n in self.trials}
        return {
            n: o for n, o in found.items() if o and is_finished(o, self.options.max_global_steps)
        }

    def next_trial(self) -> int | None:
        return min(self.trials.keys() - self.outcomes().keys(), default=None)

    def record_death(self, reason: str) -> None:
        if (number := self.next_trial()) is not None:
            record_crash(self.folder / f"trial_{number}", self.trials[number].identity, reason)

    def run(self, on_step: OnStep) -> None:
        job = planned_job(self.options, self.version)
        with claim(self.folder, resume=True, overwrite=False):
            for turn, number in enumerate(sorted(self.trials.keys() - self.outcomes().keys())):
                if turn:
                    forget_compiles()
                folder, trial = self.folder / f"trial_{number}", self.trials[number]
                with crash_recorded(folder, trial.identity):
                    run_trial(job, trial, folder, self.options, on_step)


def planned_job(options: Options, version: Version) -> Job:
    submission = load_submission(options.submission_path)
    job = make_job(options, submission)
    if version_of(submission, workload_digest(options.workload, job.workload)) != version:
        raise ShimError(
            "The submission, the workload or its data is not what it was when the command began. "
            "Leave them alone while it runs, and let a workload make its data from a fixed seed."
        )
    return job


def load_workloads(references: Sequence[str], data_dir: str | None) -> dict[str, Loaded]:
    """By name. Their data is checked."""
    found: dict[str, str] = {}
    for reference in expanded(references):
        if found.setdefault(name := workload_name(reference), reference) != reference:
            raise ShimError(f"Two workloads are named {name}. Give each a file of its own name.")
    loaded = {}
    for name, reference in found.items():
        prepare_data(workload := load_workload(reference)[1], data_dir)
        loaded[name] = Loaded(reference, workload, workload_digest(reference, workload))
    return loaded


def plan(
    entrants: Mapping[str, Entrant],
    workloads: Sequence[str],
    seeds: list[int],
    max_steps_factor: float,
    shared: Options,
) -> list[StudyTask]:
    """Checks every submission, hyperparameter and data file, and writes nothing.

    Submissions take turns, so that a machine's drift in speed falls on all of them alike.
    """
    loaded, root = (
        load_workloads(workloads, shared.data_dir),
        Path(shared.experiment_dir).expanduser(),
    )
    if not (entrants and loaded):
        raise ShimError("There is nothing to run. Name at least one submission and one workload.")
    presets = [entrant.source for entrant in entrants.values() if is_preset(entrant.source)]
    if len(presets) == len(entrants) and (
        shared.tuning_search_space or shared.tuning_ruleset != "self"
    ):
        raise ShimError(
            "What is already tuned runs one trial. Remove the flags of external tuning."
        )
    for source in set(presets) - {BASELINE}:
        read_preset(source).check_workloads(loaded)
    stored, tasks = store.stored_in(root, "*/study_*/*_jax/"), []
    numbers = store.study_numbers(stored, seeds)
    for seed, name, label in itertools.product(seeds, loaded, entrants):
        (reference, workload, digest), study = loaded[name], f"study_{numbers[seed]}"
        options = shared.but(workload=reference, experiment_name=f"{label}/{study}", rng_seed=seed)
        options = in_examples(entrants[label].options(options, name, workload), name, workload)
        steps = max(int(max_steps_factor * (options.step_hint or workload.step_hint)), 1)
        options.max_global_steps = shared.max_global_steps or steps
        submission = load_submission(options.submission_path)
        version = version_of(submission, digest)
        points = (
            suited(p, options, submission, workload)
            for p in trial_points(options, submission).values()
        )
        trials = [store.planned(version, submission, options, point) for point in points]
        folder, budget = (
            root / label / study / f"{name}_jax",
            budget_of(workload, options.tuning_ruleset),
        )
        _refuse_to_pool(folder, trials, options, stored)
        numbered = _numbered(trials, [trial for trial in stored if trial.folder.parent == folder])
        title = f"{label} on {name}, study {numbers[seed]}"
        tasks.append(StudyTask(title, folder, numbered, options, version, budget))
    return tasks


def in_examples(options: Options, name: str, workload: spec.Workload) -> Options:
    """At another batch size, the horizon and the evaluations keep their place in the data."""
    usual = load_submission(options.submission_path).batch_size(name, workload)
    if not (size := options.batch_size):
        return options.but(batch_size=usual)
    check_batch_size(size, workload)
    steps = {"step_hint": workload.step_hint}
    if not (options.eval_period_steps or options.eval_period_sec):
        steps["eval_period_steps"] = getattr(workload, "eval_period_steps", 0)
    return options.but(**{key: rescaled(n, usual, size) for key, n in steps.items() if n})


def refuse_other_versions(folder: Path, version: Version, stored: list[Stored], fix: str) -> None:
    """One label has one version of the code, and one workload's name has one workload."""
    for trial in stored:
        if not (trial.is_result and trial.identity and (old := trial.identity.version)):
            continue
        if trial.folder.parent.name == folder.name and old.workload != version.workload:
            raise ShimError(
                f"{trial.folder} ran on another version of its workload: the code, the data or the "
                "target has changed. Choose another --experiment_dir, or remove those results."
            )
        if trial.folder.parents[2] == folder.parents[1] and old[:2] != version[:2]:
            what = "the submission's code" if old.code != version.code else "this package"
            raise ShimError(
                f"{folder.parents[1]} holds results of another version of {what}. {fix}"
            )


def _refuse_to_pool(
    folder: Path, trials: list[Planned], options: Options, stored: list[Stored]
) -> None:
    """A score takes all of a label's trials on a workload for repeats of one experiment."""
    wanted = {identity for trial in trials for identity in trial.identities}
    assert trials[0].identity.version is not None
    refuse_other_versions(folder, trials[0].identity.version, stored, _ANOTHER_LABEL)
    for path, old, outcome in (trial for trial in stored if trial.is_result):
        if not (old and outcome) or (path.parents[2], path.parent.name) != (
            folder.parents[1],
            folder.name,
        ):
            continue
        # A sampled search space gives each seed other points.
        is_free = path.parent != folder and options.tuning_ruleset == "external"
        alike = dataclasses.replace(old, seed=trials[0].identity.seed)
        if old.budget != trials[0].identity.budget or not (is_free or alike in wanted):
            raise ShimError(
                f"{path} was run with other hyperparameters, or another batch size or budget. "
                + _ANOTHER_LABEL
            )
        if outcome.steps > (options.max_global_steps or 0):
            raise ShimError(f"{path} took {outcome.steps} steps, over this limit. {_ANOTHER_LABEL}")


def _numbered(trials: list[Planned], stored: list[Stored]) -> dict[int, Planned]:
    """A trial that is there keeps its number, and a new one takes the first that is free."""
    numbered, new = dict[int, Planned](), []
    for trial in trials:
        same = (old.number for old in stored if old.identity in trial.identities)
        if number := next((number for number in same if number not in numbered), None):
            numbered[number] = trial
        else:
            new.append(trial)
    free = (number for number in itertools.count(1) if number not in numbered)
    return dict(sorted((numbered | dict(zip(free, new, strict=False))).items()))


def prepare(tasks: Sequence[StudyTask]) -> None:
    """Lets what crashed run again, and takes what has finished under another label from there."""
    root = tasks[0].folder.parents[2]
    results = {t.identity: t for t in store.stored_in(root, "*/study_*/*_jax/") if t.is_result}
    for task in tasks:
        with claim(task.folder, resume=True, overwrite=False):
            for old in (old for old in store.stored_in(task.folder) if not old.is_result):
                trial = task.trials.get(old.number)
                if trial and old.identity in trial.identities:
                    (old.folder / "outcome.json").unlink(missing_ok=True)
                else:
                    store.set_aside(old)
            for number, trial in task.trials.items():
                folder, twin = task.folder / f"trial_{number}", results.get(trial.identity)
                is_short = (
                    twin
                    and twin.outcome
                    and twin.outcome.steps <= (task.options.max_global_steps or 0)
                )
                if (
                    twin
                    and is_short
                    and twin.folder.parent.name == task.folder.name
                    and not folder.exists()
                ):
                    store.copy_result(twin.folder, folder)
