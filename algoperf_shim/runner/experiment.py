"""Runs the trials of one submission on one workload."""

import contextlib
import dataclasses
import math
import traceback
from collections.abc import Callable
from pathlib import Path

from ml_collections import ConfigDict

from submissions.core import HyperparameterError

from .. import hosts
from ..errors import ShimError
from ..files import JsonObject
from ..workloads import workload_name
from . import records
from .folders import claim, workload_folder
from .job import Job, make_job
from .loading import LoadedSubmission, load_submission
from .loop import OnStep, TrialLoop
from .progress import STEP_LIMIT, Outcome, crashed
from .search_space import Point
from .tuning import default_ruleset, trial_points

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

    with contextlib.ExitStack() as stack:
        hold = claim(folder, config.resume_last_run, config.overwrite)
        hosts.on_first(stack.enter_context, hold)
        points = {
            n: hosts.on_first(records.resumed_point, folder / f"trial_{n}", point, overrides)
            for n, point in points.items()
        }
        trials = {}
        for number, point in points.items():
            trial_folder = folder / f"trial_{number}"
            outcome = hosts.on_first(records.read_outcome, trial_folder)
            if outcome is None or not is_finished(outcome, job.max_global_steps):
                try:
                    outcome = _run_trial(job, point, trial_folder, config, on_trial(job, number))
                except Exception as error:
                    if not keep_going or isinstance(error, ShimError):
                        raise
                    (trial_folder / "traceback.txt").write_text(traceback.format_exc(), "utf-8")
                    outcome = crashed(traceback.format_exception_only(error)[0].splitlines()[0])
                hosts.on_first(records.write_outcome, trial_folder, outcome)
            trials[number] = (point, outcome)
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
    """A trial that a step limit ended goes on under a higher one."""
    return outcome.ending != STEP_LIMIT or outcome.steps >= (max_global_steps or math.inf)


def _run_trial(
    job: Job, point: Point | None, folder: Path, config: ConfigDict, on_step: OnStep
) -> Outcome:
    hosts.on_first(lambda: folder.mkdir(exist_ok=True))
    try:
        loop = TrialLoop(job, point, folder, hosts.on_first(records.times_started, folder))
        hosts.on_first(records.write_start, folder, job, point, config)
        return loop.run(on_step)
    except HyperparameterError as error:  # Some show only beside a batch.
        raise ShimError(str(error)) from None
