"""What the commands of many trials share: where those run, and the display of their progress."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import jax
from absl import flags
from rich import progress as bars

from ..files import JsonObject
from ..runner.launch.launchers import Launch
from ..runner.launch.tasks import SPARE_SECONDS, Task
from ..runner.trial.progress import Outcome
from . import options
from .console import errors, shown


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "save_checkpoints",
        None,
        "Save checkpoints, so that an interrupted trial goes on. It is the default on Slurm alone.",
        values,
    )
    options.define_keeping(values)
    options.define_wandb(values)
    flags.DEFINE_enum("launcher", "local", ["local", "slurm"], "Where the trials run.", values)
    options.define_count(
        values,
        "jobs",
        "How many processes run at once: by default 1, or 100 on Slurm. 0 runs trials in this one.",
        0,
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


def define_study_flags(values: flags.FlagValues, folder: str) -> None:
    options.define_workloads(values)
    options.define_data_dir(values)
    text = "How often to repeat everything, each time with another seed."
    flags.DEFINE_integer("num_studies", 3, text, 1, 1000, values)
    text = "The first study's seed. Each later study adds 1."
    flags.DEFINE_integer("rng_seed", 0, text, 0, 2**31, values)
    options.define_count(values, "max_global_steps", "End trials at this step.")
    options.define_eval_period(values)
    flags.DEFINE_string("experiment_dir", folder, "The folder for the trials.", values)
    define_flags(values)


def with_launch(given: JsonObject) -> JsonObject:
    """Puts one `Launch` in the place of its flags."""
    own = {name: given.pop(name) for name in ("launcher", "jobs", "sbatch", "stuck_after_sec")}
    if own["jobs"] != 0:
        jax.config.update("jax_platforms", "cpu")  # Planning must leave the GPUs to the workers.
    return given | {"launch": Launch(**own, watch=_watch)}


def _described(outcome: Outcome) -> str:
    result = "" if outcome.validation is None else f", validation {shown(outcome.validation)}"
    return f"{outcome.ending}{result}. {outcome.message}".strip()


@contextlib.contextmanager
def _watch(tasks: Sequence[Task]) -> Iterator[Callable[[list[Task]], None]]:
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
            yield on_poll
        except KeyboardInterrupt:
            errors.print("To go on, run the same command again.")
            raise
