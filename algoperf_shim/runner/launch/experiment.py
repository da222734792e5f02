"""Runs the trials of one submission on one workload."""

import contextlib
import dataclasses
import functools
import shutil
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from submissions.core import HyperparameterError

from ... import hosts
from ...errors import ShimError, is_disk_full, summary
from ...files import append, read_json
from ...old_api import old_api_notice
from ..plan.job import Job, make_job
from ..plan.loading import LoadedSubmission, workload_name
from ..plan.objects import is_description
from ..plan.options import Options
from ..plan.search_space import Configuration
from ..plan.tuning import (
    adapt_to_workload,
    default_ruleset,
    self_tuning_configuration,
    trial_configurations,
)
from ..store import identity as store
from ..store import records
from ..store.dashboard import Dashboard, require_wandb
from ..store.folders import claim, discard, workload_folder
from ..store.identity import Identity, is_finished
from ..store.origin import Origin
from ..store.versions import Version
from ..trial.compiles import compile_caches
from ..trial.loop import OnStep, TrialLoop
from ..trial.progress import CRASHED, Outcome, crashed
from .subjects import Subjects, load_afresh

_PATHS = ("submission_path", "workload", "data_dir")  # These may differ from host to host.

# Called as each trial starts, with its number.
OnTrial = Callable[[Job, int], OnStep]


@dataclasses.dataclass(frozen=True)
class Experiment:
    """An experiment holds the configuration and the outcome of each trial of one `run`."""

    job: Job
    folder: Path
    trials: dict[int, tuple[Configuration | None, Outcome]]


def silent(job: Job, number: int) -> OnStep:
    """Returns a step callback that does nothing."""
    return lambda step, result: None


def run_experiment(options: Options, on_trial: OnTrial = silent) -> Experiment:
    """Runs or resumes the trials that `options` describe, and returns their outcomes.

    It checks all that it can before it writes anything, and fills in the options that are `None`.
    """
    if options.use_wandb:
        require_wandb()
    subjects = Subjects()
    submission = subjects.submission(options.submission_path)
    overrides = dict(options.hparams)
    names = (submission.name, workload_name(options.workload))
    first_names, first, folder, configurations = hosts.on_first(_plan, options, submission)
    if names != first_names:
        raise ShimError(
            f"This process was given {' on '.join(names)}, and the first one "
            f"{' on '.join(first_names)}. Give them all the same flags."
        )
    options = first.but(**{name: getattr(options, name) for name in _PATHS})
    loaded = load_afresh(options.workload, options.data_dir)
    subject = subjects.of(options.submission_path, loaded)
    job = make_job(options, submission, loaded=(loaded.name, loaded.workload))
    options.batch_size = job.batch_size
    configurations = {
        n: adapt_to_workload(configuration, options, submission, job.workload)
        for n, configuration in configurations.items()
    }
    self_tuned = None
    if submission.definition is not None:
        self_tuned = adapt_to_workload(
            self_tuning_configuration(submission, {}), options, submission, job.workload
        )

    with contextlib.ExitStack() as stack:
        hosts.on_first(
            stack.enter_context, claim(folder, options.resume_last_run, options.overwrite)
        )
        folders = {n: folder / f"trial_{n}" for n in configurations}
        replace = options.overwrite
        if not replace:
            hosts.on_first(_refuse_edits, folder, subject.version, job.max_global_steps)
            fields = job.submission.field_names
            resumed = functools.partial(hosts.on_first, records.resumed_configuration)
            configurations = {
                n: resumed(folders[n], self_tuned, p, overrides, fields)
                for n, p in configurations.items()
            }
        trials = {}
        for number, configuration in configurations.items():
            outcome = None if replace else hosts.on_first(store.read_outcome, folders[number])
            if (
                not outcome
                or outcome.ending == CRASHED
                or not is_finished(outcome, job.max_global_steps)
            ):
                outcome = run_trial(
                    job,
                    folder=folders[number],
                    options=options,
                    configuration=configuration,
                    identity=store.identity_of(subject.version, submission, options, configuration),
                    origin=subject.origin,
                    on_step=on_trial(job, number),
                    replace=replace,
                )
            trials[number] = (configuration, outcome)
            replace = False
    return Experiment(job, folder, trials)


@contextlib.contextmanager
def replayed(checkpoint: Path, options: Options) -> Iterator[Options]:
    """Copies a trial, as it was at a checkpoint, into a new experiment.

    It gives the options that resume the copy, and removes the copy if that never starts.
    """
    if not (checkpoint.is_file() and (checkpoint.parent / "flags_0.json").is_file()):
        raise ShimError(f"{checkpoint} is no checkpoint in a trial's folder. Check the path.")
    if options.resume_last_run or options.overwrite:
        raise ShimError("--replay_from makes a new experiment. Give it without the other flag.")
    flags = read_json(checkpoint.parent / "flags_0.json")
    number = int(checkpoint.parent.name[6:])
    # The caller passes again what the trial got as a Python object.
    named = (name for name in ("submission_path", "workload") if not is_description(flags[name]))
    options = options.but(**{name: flags[name] for name in named})
    if any(str(getattr(options, name)) != flags[name] for name in ("submission_path", "workload")):
        raise ShimError(
            f"That trial ran {flags['submission_path']} on {flags['workload']}. Pass the same "
            "from Python."
        )
    folder = workload_folder(options, flags["submission_name"], workload_name(options.workload))
    if flags["tuning_ruleset"] == "external":
        options = options.but(hparam_start_index=number - 1, hparam_end_index=number)
    name = options.experiment_name or folder.parent.name
    copy = folder / f"trial_{number}"
    starts = records.times_started(checkpoint.parent)
    new_parents = [parent for parent in folder.parents if not parent.exists()]
    others = shutil.ignore_patterns("checkpoint_*", "outcome.json", "wandb")
    with claim(folder, resume=False, overwrite=False):
        shutil.copy(checkpoint, shutil.copytree(checkpoint.parent, copy, ignore=others))
    try:
        yield options.but(experiment_name=name, resume_last_run=True)
    except ShimError:
        if records.times_started(copy) == starts:
            shutil.rmtree(folder)
            for parent in new_parents:
                with contextlib.suppress(OSError):  # Another run has written there meanwhile.
                    parent.rmdir()
        raise


def _refuse_edits(folder: Path, version: Version, max_global_steps: int | None) -> None:
    """Refuses stored results of another workload version, or finished ones of other code."""
    for trial in store.stored_in(folder):
        if not (trial.is_result and trial.outcome and trial.identity and trial.identity.version):
            continue
        old = trial.identity.version
        goes_on = not is_finished(trial.outcome, max_global_steps)
        is_same_code = old.code.endswith(version.code) and old.plugin.endswith(version.plugin)
        if not (old.workload.endswith(version.workload) and (is_same_code or goes_on)):
            raise ShimError(
                f"{trial.folder} ran another version of the submission or the workload. Start "
                "afresh with --overwrite, or under another --experiment_name."
            )


def _plan(
    options: Options, submission: LoadedSubmission
) -> tuple[tuple[str, str], Options, Path, dict[int, Configuration | None]]:
    """Returns the names, the completed options, the folder and each trial's configuration."""
    name = workload_name(options.workload)
    folder = workload_folder(options, submission_name=submission.name, workload_name=name)
    if options.resume_last_run:
        folder = _folder_to_resume(folder, options, submission)
        records.inherit_flags(options, folder, submission)
    options.rng_seed = options.rng_seed or 0
    options.timed = bool(options.loader_sec) if options.timed is None else options.timed
    options.tuning_ruleset = options.tuning_ruleset or default_ruleset(options, submission)
    return (submission.name, name), options, folder, trial_configurations(options, submission)


def _folder_to_resume(folder: Path, options: Options, submission: LoadedSubmission) -> Path:
    """Returns the folder to resume. Earlier releases named `FILE.py:NAME` by its file alone."""
    file, colon, _ = str(options.workload).partition(".py:")
    if folder.exists() or not colon:
        return folder
    earlier = workload_folder(options, submission.name, Path(file).name)
    is_same = (records.last_flags(earlier) or {}).get("workload") == options.workload
    return earlier if is_same else folder


@contextlib.contextmanager
def crash_recorded(folder: Path, identity: Identity) -> Iterator[None]:
    """Makes an exception the trial's outcome, unless the user can mend its cause and go on."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ShimError) or is_disk_full(error):
            raise
        record_crash(folder, identity, summary(error))
        append(folder / "traceback.txt", traceback.format_exc().encode(errors="replace"))


def record_crash(folder: Path, identity: Identity, reason: str) -> None:
    """Writes a crash as the trial's outcome, and its identity if it has none yet."""
    folder.mkdir(parents=True, exist_ok=True)
    if store.read_identity(folder) is None:
        identity.write(folder)
    store.write_outcome(folder, crashed(reason))


def _write_identity(folder: Path, new: Identity, origin: Origin) -> None:
    """Writes a trial's identity. One that resumes on edited code records both versions.

    A trial of an earlier release, whose version is unknown, keeps an unknown version.
    """
    if (old := store.read_identity(folder)) is None or not records.times_started(folder):
        origin.write(folder)
        new.write(folder)
    elif old.version and new.version:
        pairs = zip(old.version, new.version, strict=True)
        both = Version(*(a if a.endswith(b) else f"{a}+{b}" for a, b in pairs))
        if both != old.version:
            origin.write(folder, suffix=f"_{records.times_started(folder)}")
        dataclasses.replace(new, version=both).write(folder)


def run_trial(
    job: Job,
    *,
    folder: Path,
    options: Options,
    configuration: Configuration | None,
    identity: Identity,
    origin: Origin,
    on_step: OnStep,
    replace: bool = False,
) -> Outcome:
    """Runs or resumes one trial in `folder`, and writes and returns its outcome.

    With `replace`, the experiment that `folder` is part of is removed after the first step.
    """

    def begin() -> None:
        if replace:
            discard(folder.parent)
        folder.mkdir(exist_ok=True)
        _write_identity(folder, identity, origin)
        records.write_start(folder, job, configuration, options)

    has_stepped = False

    def after_step(step: int, result: dict[str, float] | None) -> None:
        nonlocal has_stepped
        has_stepped = True
        on_step(step, result)

    try:
        with compile_caches(job.timed), contextlib.ExitStack() as stack:
            if replace:
                loop = TrialLoop(
                    job,
                    configuration,
                    folder,
                    preemption_count=0,
                    clear_folder=lambda: hosts.on_first(begin),
                )
            else:
                hosts.on_first(lambda: folder.mkdir(exist_ok=True))
                loop = TrialLoop(
                    job, configuration, folder, hosts.on_first(records.times_started, folder)
                )
                hosts.on_first(begin)
            dashboard = Dashboard(job, configuration, options) if options.use_wandb else None
            outcome = loop.run(after_step, dashboard and stack.enter_context(dashboard))
    # Some hyperparameters can be checked only against the first batch.
    except HyperparameterError as error:
        raise ShimError(str(error)) from None
    except Exception as error:
        is_its_own = not (has_stepped or isinstance(error, (ShimError, OSError)))
        if is_its_own and (notice := old_api_notice(job.submission.path, error)):
            raise ShimError(f"{notice} Its first step stops with {summary(error)}.") from None
        raise
    hosts.on_first(store.write_outcome, folder, outcome)
    return outcome
