"""Usage: algoperf-shim run [flags]

Trains a submission on a workload, as the official runner would, and prints a table of the trials.
"""

import functools
import logging
import math
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from absl import flags
from rich import progress as bars

from ..api.running import Run, RunArguments, run
from ..errors import ShimError, ShownElsewhere, explained
from ..runner.launch import cluster
from ..runner.launch.experiment import Experiment
from ..runner.plan.job import Job
from ..runner.trial.loop import OnStep
from . import options
from .console import errors, output, print_table, shown


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `run`."""
    options.define(values, RunArguments)
    flags.DEFINE_string(
        "coordinator_address",
        None,
        "Join a job of several processes, whose first one listens at this HOST:PORT.",
        values,
    )
    flags.DEFINE_integer(
        "num_processes",
        None,
        "Expect so many processes in the job. With 1, Slurm's variables are ignored.",
        lower_bound=1,
        flag_values=values,
    )
    flags.DEFINE_integer(
        "process_id",
        None,
        "Give this process's number in the job, counted from 0.",
        lower_bound=0,
        flag_values=values,
    )


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Runs `run`, and prints its result."""
    options.refuse_arguments(arguments)
    place = cluster.find_place(
        values.coordinator_address, values.num_processes, values.process_id, os.environ
    )
    train = functools.partial(run, **options.given(values, RunArguments))
    try:
        with cluster.joined(place):
            if place is None or place.process_id == 0:
                _run_and_show(train)
            else:
                logging.disable(logging.ERROR)  # The first process has the same to say.
                train()
    except BaseException as error:
        if place is None:
            raise
        _abandon_job(error)


def _abandon_job(error: BaseException) -> NoReturn:
    """Reports an error and exits at once. An ordinary exit would wait for the other processes."""
    status = 130 if isinstance(error, KeyboardInterrupt) else 1
    if isinstance(error, (ShimError, OSError)):
        status = 1 if isinstance(error, cluster.ProcessLost) else 2
        if not isinstance(error, ShownElsewhere):
            errors.print(f"Error: {explained(error)}", style="red", soft_wrap=True)
    elif status == 1:
        traceback.print_exception(error)
    sys.stdout.flush()
    os._exit(status)


def _run_and_show(train: Callable[..., Run]) -> None:
    display = _Display()
    try:
        experiment = train(on_trial=display.start_trial).experiment
    except KeyboardInterrupt:
        display.bars.stop()
        errors.print("To go on from the last checkpoint, add --resume_last_run.")
        raise
    finally:
        display.bars.stop()
    _print_trials(experiment)


class _Display:
    """A progress bar for each trial, with its latest validation result."""

    def __init__(self) -> None:
        self.bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            bars.TextColumn("{task.fields[status]}", markup=False),
            console=errors,
            refresh_per_second=4,
            redirect_stdout=output.is_terminal,
        )

    def start_trial(self, job: Job, number: int) -> OnStep:
        self.bars.start()
        for earlier in self.bars.task_ids:
            self.bars.stop_task(earlier)
        metric = job.workload.target_metric_name
        target = _target_of(job)
        total = job.max_global_steps or job.workload.step_hint
        task = self.bars.add_task(f"trial {number}", total=total, status="compiling")

        def on_step(step: int, result: dict[str, float] | None) -> None:
            self.bars.update(task, completed=step, total=max(total, step))
            if result and (value := result.get(f"validation/{metric}")) is not None:
                self.bars.update(task, status=f"{metric} {value:.4f}{target}")

        return on_step


def _target_of(job: Job) -> str:
    metric, target = job.workload.target_metric_name, job.workload.validation_target_value
    return f" (target: validation {metric} {target:g})" if math.isfinite(target) else ""


def _print_trials(experiment: Experiment) -> None:
    job = experiment.job
    configurations = [configuration or {} for configuration, _ in experiment.trials.values()]
    hparam_names = dict.fromkeys(
        hparam for configuration in configurations for hparam in configuration
    )
    shared = [
        hparam
        for hparam in hparam_names
        if all(p.get(hparam) == configurations[0].get(hparam) for p in configurations)
    ]
    has_echoes = any(outcome.echoed_batches for _, outcome in experiment.trials.values())
    rows = []
    for number, (configuration, outcome) in experiment.trials.items():
        reached = f"step {outcome.steps_to_target}"
        if job.timed:
            reached = f"{outcome.seconds_to_target or 0:.2f} s, {reached}"
        own = " ".join(
            f"{k}={shown(v)}" for k, v in (configuration or {}).items() if k not in shared
        )
        rows.append(
            (
                number,
                outcome.ending,
                *((outcome.steps, outcome.echoed_batches) if has_echoes else (outcome.steps,)),
                None if outcome.validation is None else f"{outcome.validation:.4f}",
                reached if outcome.steps_to_target else None,
                own,
            )
        )
    headers = [
        "trial",
        "ending",
        *(("fresh batches", "echoed batches") if has_echoes else ("steps",)),
        job.workload.target_metric_name,
        "to target",
        "hyperparameters",
    ]
    columns = len(headers) - (len(shared) == len(hparam_names))
    print_table(
        f"{job.submission.name} on {job.workload_name}{_target_of(job)}",
        headers[:columns],
        (row[:columns] for row in rows),
    )
    output.print()
    for number, (_, outcome) in experiment.trials.items():
        if outcome.message:
            output.print(f"Trial {number}: {outcome.message}", soft_wrap=True)
    if shared:
        common = " ".join(f"{hparam}={shown(configurations[0][hparam])}" for hparam in shared)
        output.print(f"Hyperparameters: {common}", soft_wrap=True)
    output.print(f"Logs: {experiment.folder}", soft_wrap=True)
