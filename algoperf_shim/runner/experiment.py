"""Runs the trials of one submission on one workload."""

import contextlib
import dataclasses
import math
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from ml_collections import ConfigDict

from submissions.core import HyperparameterError

from .. import hosts
from ..errors import ShimError, is_disk_full, summary
from ..files import JsonObject, append
from ..old_api import old_api_notice
from ..workloads import workload_name
from . import records
from .dashboard import Dashboard, require_wandb
from .folders import claim, discard, workload_folder
from .job import Job, make_job
from .loading import LoadedSubmission, load_submission
from .loop import OnStep, TrialLoop
from .progress import SCHEDULE_OVER, STEP_LIMIT, Outcome, crashed
from .search_space import Point
from .tuning import default_ruleset, self_tuning_point, suited, trial_points

_PATHS = ("submission_path", "workload", "data_dir")  # These may differ from host to host.

# Called as each trial starts, with its number.
OnTrial = Callable[[Job, int], OnStep]


@dataclasses.dataclass(frozen=True)
class Experiment:
    job: Job
    folder: Path
    trials: dict[int, tuple[Point | None, Outcome]]


def _silent(job: Job, number: int) -> OnStep:
    return lambda step, result: None


def run_experiment(
    config: ConfigDict, on_trial: OnTrial = _silent, keep_going: bool = False
) -> Experiment:
    """Checks all that it can before it writes anything. It fills in the undecided options.

    With `keep_going`, an exception in a trial becomes its outcome, and the next trial starts.
    """
    if config.resume_last_run and config.overwrite:
        raise ShimError("--resume_last_run and --overwrite contradict each other. Keep one.")
    if config.eval_period_steps and config.eval_period_sec:
        raise ShimError("--eval_period_steps and --eval_period_sec are alternatives. Keep one.")
    if config.use_wandb:
        require_wandb()
    submission = load_submission(config.submission_path)
    overrides, subject = dict(config.hparams), (submission.name, workload_name(config.workload))
    first_subject, options, folder, points = hosts.on_first(_plan, config, submission)
    if subject != first_subject:
        raise ShimError(
            f"This process was given {' on '.join(subject)}, and the first one "
            f"{' on '.join(first_subject)}. Give them all the same flags."
        )
    own = {name: config[name] for name in _PATHS if config[name] is not None}
    config.update(options | own)
    job = make_job(config, submission)
    points = {n: suited(point, config, submission, job.workload) for n, point in points.items()}
    self_tuned = None
    if submission.definition is not None:
        self_tuned = suited(self_tuning_point(submission, {}), config, submission, job.workload)

    with contextlib.ExitStack() as stack:
        hold = claim(folder, config.resume_last_run, config.overwrite)
        hosts.on_first(stack.enter_context, hold)
        replace = config.overwrite
        if not replace:
            points = {
                n: hosts.on_first(
                    records.resumed_point, folder / f"trial_{n}", self_tuned, point, overrides
                )
                for n, point in points.items()
            }
        trials = {}
        for number, point in points.items():
            trial_folder = folder / f"trial_{number}"
            outcome = None if replace else hosts.on_first(records.read_outcome, trial_folder)
            if outcome is None or not is_finished(outcome, job.max_global_steps):
                on_step = on_trial(job, number)
                with crash_recorded(trial_folder) if keep_going else contextlib.nullcontext():
                    run_trial(job, point, trial_folder, config, on_step, replace)
                outcome = hosts.on_first(records.read_outcome, trial_folder)
            assert outcome is not None
            trials[number], replace = (point, outcome), False
    return Experiment(job, folder, trials)


def _plan(
    config: ConfigDict, submission: LoadedSubmission
) -> tuple[tuple[str, str], JsonObject, Path, dict[int, Point | None]]:
    """What is run, with which options, where, and with which hyperparameters."""
    subject = submission.name, workload_name(config.workload)
    folder = workload_folder(config, *subject)
    if config.resume_last_run:
        records.inherit_flags(config, folder, submission.name)
    config.rng_seed = config.rng_seed or 0
    config.tuning_ruleset = config.tuning_ruleset or default_ruleset(config, submission)
    return subject, config.to_dict(), folder, trial_points(config, submission)


def is_finished(outcome: Outcome, max_global_steps: int | None) -> bool:
    """A trial that a step limit or its schedule ended goes on under a higher limit."""
    if outcome.ending == SCHEDULE_OVER:
        return outcome.steps >= (max_global_steps or 0)
    return outcome.ending != STEP_LIMIT or outcome.steps >= (max_global_steps or math.inf)


@contextlib.contextmanager
def crash_recorded(folder: Path) -> Iterator[None]:
    """Makes an exception the trial's outcome, unless the user can mend its cause and go on."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ShimError) or is_disk_full(error):
            raise
        append(folder / "traceback.txt", traceback.format_exc().encode(errors="replace"))
        records.write_outcome(folder, crashed(summary(error)))


def run_trial(
    job: Job,
    point: Point | None,
    folder: Path,
    config: ConfigDict,
    on_step: OnStep,
    replace: bool = False,
) -> None:
    """With `replace`, the experiment that `folder` is part of is removed after the first step."""

    def begin() -> None:
        if replace:
            discard(folder.parent)
        folder.mkdir(exist_ok=True)
        records.write_start(folder, job, point, config)

    has_stepped = False

    def after_step(step: int, result: dict[str, float] | None) -> None:
        nonlocal has_stepped
        has_stepped = True
        on_step(step, result)

    try:
        if replace:
            loop = TrialLoop(job, point, folder, 0, lambda: hosts.on_first(begin))
        else:
            hosts.on_first(lambda: folder.mkdir(exist_ok=True))
            loop = TrialLoop(job, point, folder, hosts.on_first(records.times_started, folder))
            hosts.on_first(begin)
        with Dashboard(job, point, config) if config.use_wandb else contextlib.nullcontext() as to:
            outcome = loop.run(after_step, to)
    except HyperparameterError as error:  # Some show only beside a batch.
        raise ShimError(str(error)) from None
    except Exception as error:
        is_its_own = not (has_stepped or isinstance(error, (ShimError, OSError)))
        if is_its_own and (notice := old_api_notice(job.submission.path, error)):
            raise ShimError(f"{notice} Its first step stops with {summary(error)}.") from None
        raise
    hosts.on_first(records.write_outcome, folder, outcome)
