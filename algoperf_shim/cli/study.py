"""Usage: algoperf-shim study [flags]

Runs submissions × workloads × studies × trials into the official layout, ready for `score` and
`report`. Run the same command again to continue: finished trials are kept.
"""

import collections
from collections.abc import Sequence
from pathlib import Path

import jax
from absl import flags
from rich import progress as bars

from ..errors import ShimError
from ..runner.launchers import LocalLauncher, SlurmLauncher
from ..runner.study import BASELINE, StudyTask, plan
from ..runner.tasks import SPARE_SECONDS, Launcher, Task, run_tasks
from . import options
from .console import errors, output, print_table

_OFFICIAL_TRIALS = 5
_SLURM_SLOTS = 100


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_list(
        "submissions",
        [BASELINE, "nadamw"],
        f"The submissions: names, .py files, all or {BASELINE}. LABEL=NAME renames one.",
        values,
    )
    flags.DEFINE_list(
        "workloads",
        ["suite"],
        "The workloads, as names or .py files. The name suite stands for all seven.",
        values,
    )
    options.define_ruleset(values, "The ruleset.", "self")
    options.define_tuning(values)
    options.define_data_dir(values)
    flags.DEFINE_integer(
        "num_studies",
        3,
        "How often to repeat everything, each time with another seed.",
        1,
        1000,
        values,
    )
    options.define_count(
        values,
        "num_tuning_trials",
        "The number of trials in a study under external tuning. The default is 5.",
        1,
        options.MAX_TRIALS,
    )
    flags.DEFINE_integer(
        "rng_seed", 0, "The first study's seed. Each later study adds 1.", 0, 2**31, values
    )
    flags.DEFINE_float(
        "max_steps_factor", 1, "End trials at this multiple of the step hint.", 0, 1e6, values
    )
    options.define_count(
        values, "max_global_steps", "End trials at this step, in place of --max_steps_factor."
    )
    options.define_eval_period(values)
    flags.DEFINE_string("experiment_dir", "experiments/study", "The study's folder.", values)
    flags.DEFINE_bool(
        "save_checkpoints",
        False,
        "Save checkpoints, so that an interrupted trial continues and does not restart.",
        values,
    )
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


def main(values: flags.FlagValues, arguments: Sequence[str]) -> int:
    options.refuse_arguments(arguments)
    given = options.options_of(values)
    root = Path(given["experiment_dir"]).expanduser()
    launcher = _launcher(given.pop("launcher"), given.pop("jobs"), given.pop("sbatch"), root)
    stuck_after_sec = given.pop("stuck_after_sec")
    if given["tuning_ruleset"] == "external":
        given["num_tuning_trials"] = given["num_tuning_trials"] or _OFFICIAL_TRIALS
    grid = [
        given.pop(name) for name in ("submissions", "workloads", "num_studies", "max_steps_factor")
    ]
    jax.config.update("jax_platforms", "cpu")  # Planning must leave the GPUs to the workers.
    tasks = plan(grid[0], grid[1], grid[2], grid[3], given)
    if not tasks:
        raise ShimError("There is nothing to run. Name at least one submission and one workload.")
    refusals = _run(tasks, launcher, stuck_after_sec)

    endings: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for task in tasks:
        endings[task.folder.parts[-3]].update(o.ending for o in task.outcomes().values())
    kinds = list(dict.fromkeys(kind for counts in endings.values() for kind in counts))
    print_table(
        "Trials", ["submission", *kinds], ([s, *(n[k] for k in kinds)] for s, n in endings.items())
    )
    output.print(f"\nLogs: {root}. Next: `algoperf-shim score` or `report` on it.", soft_wrap=True)
    for refusal in refusals:
        errors.print(f"Error: {refusal}", style="red", soft_wrap=True)
    return 1 if refusals else 0


def _launcher(kind: str, jobs: int | None, sbatch: Sequence[str], root: Path) -> Launcher:
    if kind == "slurm":
        pairs = (option.lstrip("-").partition("=") for option in sbatch)
        return SlurmLauncher(
            jobs or _SLURM_SLOTS, root / ".slurm", {k: v or True for k, _, v in pairs}
        )
    if sbatch:
        raise ShimError("--sbatch needs --launcher=slurm.")
    return LocalLauncher(jobs or 1)


def _run(
    tasks: Sequence[StudyTask], launcher: Launcher, stuck_after_sec: float | None
) -> list[str]:
    """Prints a line for each trial that ends, above a bar with the time left."""
    seen = {(task.title, number) for task in tasks for number in task.outcomes()}
    columns = (
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        "trials,",
        bars.TimeRemainingColumn(),
        "left",
    )
    with bars.Progress(*columns, console=errors, speed_estimate_period=float("inf")) as progress:
        bar = progress.add_task("", total=sum(len(t.trials) for t in tasks), completed=len(seen))

        def on_poll(active: list[Task]) -> None:
            for task in active:
                for number, outcome in task.outcomes().items():
                    if (task.title, number) not in seen:
                        seen.add((task.title, number))
                        progress.advance(bar)
                        (state,) = progress.tasks
                        left = (
                            f", {state.time_remaining / 60:.0f} min left"
                            if state.time_remaining
                            else ""
                        )
                        line = f"{task.title}, trial {number}: {outcome.ending}. {outcome.message}"
                        errors.print(
                            f"[{len(seen)}/{state.total:.0f}{left}] {line}".strip(), soft_wrap=True
                        )

        try:
            return run_tasks(tasks, launcher, on_poll, stuck_after_sec)
        except KeyboardInterrupt:
            errors.print("To go on, run the same command again.")
            raise
