"""What `study` and `tune` share: where their trials run, and the display of their progress."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
from absl import flags
from rich import progress as bars

from ..errors import ShimError
from ..files import JsonObject
from ..runner.dashboard import require_wandb
from ..runner.launchers import LocalLauncher, SlurmLauncher
from ..runner.progress import Outcome
from ..runner.tasks import SPARE_SECONDS, Launcher, Task, run_tasks
from . import options
from .console import errors, shown

_SLURM_SLOTS = 100


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "save_checkpoints",
        False,
        "Save checkpoints, so that an interrupted trial continues and does not restart.",
        values,
    )
    options.define_wandb(values)
    flags.DEFINE_enum("launcher", "local", ["local", "slurm"], "Where the trials run.", values)
    options.define_count(
        values,
        "jobs",
        f"How many processes run at once. The default is 1, or {_SLURM_SLOTS} on Slurm.",
    )
    flags.DEFINE_multi_string(
        "sbatch", [], "Pass an option to sbatch, as NAME=VALUE, such as gpus=1.", values
    )
    flags.DEFINE_float(
        "stuck_after_sec",
        None,
        "End a trial that takes no step for this long. The default is its budget plus "
        f"{SPARE_SECONDS} s.",
        1,
        None,
        values,
    )


def runner_from(given: JsonObject, root: Path) -> Callable[[Sequence[Task]], list[str]]:
    """Takes its flags out of `given`. The result runs tasks, and returns why any gave up."""
    if given["use_wandb"]:
        require_wandb()
    launcher = _launcher(given.pop("launcher"), given.pop("jobs"), given.pop("sbatch"), root)
    jax.config.update("jax_platforms", "cpu")  # Planning must leave the GPUs to the workers.
    return functools.partial(_run, launcher, given.pop("stuck_after_sec"))


def _launcher(kind: str, jobs: int | None, sbatch: Sequence[str], root: Path) -> Launcher:
    if kind == "slurm":
        pairs = (option.lstrip("-").partition("=") for option in sbatch)
        return SlurmLauncher(
            jobs or _SLURM_SLOTS, root / ".slurm", {k: v or True for k, _, v in pairs}
        )
    if sbatch:
        raise ShimError("--sbatch needs --launcher=slurm.")
    return LocalLauncher(jobs or 1)


def _described(outcome: Outcome) -> str:
    result = "" if outcome.validation is None else f", validation {shown(outcome.validation)}"
    return f"{outcome.ending}{result}. {outcome.message}".strip()


def _run(launcher: Launcher, stuck_after_sec: float | None, tasks: Sequence[Task]) -> list[str]:
    """Prints a line for each trial that ends, above a bar with the time left."""
    seen = {(task.title, number) for task in tasks for number in task.outcomes()}
    expected = {task.title: task.expected_trials for task in tasks}
    columns = (
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        "trials,",
        bars.TimeRemainingColumn(),
        "left",
    )
    with bars.Progress(*columns, console=errors, speed_estimate_period=float("inf")) as progress:
        bar = progress.add_task("", total=sum(expected.values()), completed=len(seen))

        def show(task: Task, number: int, outcome: Outcome) -> None:
            expected[task.title] = task.expected_trials
            progress.update(bar, advance=1, total=(total := sum(expected.values())))
            seconds = progress.tasks[0].time_remaining
            left = f", {seconds / 60:.0f} min left" if seconds else ""
            line = f"{task.title}, trial {number}: {_described(outcome)}"
            errors.print(f"[{len(seen)}/{total}{left}] {line}", soft_wrap=True)

        def on_poll(active: list[Task]) -> None:
            for task in active:
                for number, outcome in task.outcomes().items():
                    if (task.title, number) not in seen:
                        seen.add((task.title, number))
                        show(task, number, outcome)

        try:
            return run_tasks(tasks, launcher, on_poll, stuck_after_sec)
        except KeyboardInterrupt:
            errors.print("To go on, run the same command again.")
            raise
