"""A submission on a workload: what all of its trials have in common."""

import dataclasses
from collections.abc import Callable

from submissions.core.trial import SELF_TUNING_BUDGET

from ... import spec
from ...errors import ShimError
from ...workloads import prepare_data
from .loading import LoadedSubmission, check_divisible, load_workload
from .options import Options

# Gets the step and the result of an evaluation. It returns why the trial should end, if it should.
Pruner = Callable[[int, dict[str, float]], str | None]


@dataclasses.dataclass(frozen=True)
class Job:
    """A job holds the loaded submission and workload, and the settings that all trials share."""

    submission: LoadedSubmission
    workload_name: str
    workload: spec.Workload
    tuning_ruleset: str
    seed: int
    data_dir: str
    batch_size: int
    eval_batch_size: int
    eval_period_steps: int | None  # If set, it is used instead of the period in seconds.
    eval_period_sec: float
    max_global_steps: int | None
    save_checkpoints: bool
    keeps_all_checkpoints: bool = False
    stops_at_target: bool = True
    pruner: Pruner | None = None
    timed: bool = False  # Whether its time may be scored.
    loader_sec: float | None = None  # If set, the loader takes so long for a batch.

    @property
    def budget(self) -> float:
        """Returns a trial's time budget in seconds."""
        return budget_of(self.workload, self.tuning_ruleset)


def budget_of(workload: spec.Workload, ruleset: str | None) -> float:
    """Returns a workload's time budget in seconds under a ruleset."""
    return (SELF_TUNING_BUDGET if ruleset == "self" else 1) * workload.max_allowed_runtime_sec


def set_fact(workload: spec.Workload, name: str, value: float) -> None:
    """Changes a fact such as `step_hint`, which an official workload has as a property."""
    cls = type(workload)
    if isinstance(getattr(cls, name, None), property):
        workload.__class__ = type(cls.__name__, (cls,), {name: value, "__module__": cls.__module__})
    setattr(workload, name, value)


def rescaled(steps: float, batch_size: int, new_batch_size: int) -> int:
    """Returns the number of steps that reads as many examples at the new batch size."""
    return max(int(steps * batch_size / new_batch_size), 1)


def check_batch_size(size: int, workload: spec.Workload) -> None:
    """Refuses a batch size that is far larger than the workload's training set."""
    if size > max(10 * workload.num_train_examples, 2**16):
        raise ShimError(
            f"The batch size is {size:,}, and the workload has {workload.num_train_examples:,} "
            "training examples. Choose a smaller one."
        )


def make_job(
    options: Options, submission: LoadedSubmission, loaded: tuple[str, spec.Workload] | None = None
) -> Job:
    """Loads the workload and its data, so that any problem shows before a folder is touched.

    Jobs that get one `loaded` workload, with its name, share its data and what was compiled for it.
    """
    name, workload = loaded or load_workload(options.workload)
    if options.step_hint:
        set_fact(workload, "step_hint", options.step_hint)
        if getattr(workload, "max_global_steps", None):
            set_fact(workload, "max_global_steps", options.step_hint)
    batch_size = options.batch_size or submission.batch_size(name, workload)
    eval_batch_size = submission.eval_batch_size(name, workload)
    data_dir = prepare_data(workload, options.data_dir)
    check_batch_size(batch_size, workload)
    check_divisible(batch_size, "batch size", "Choose another with --batch_size.")
    by_steps = None if options.eval_period_sec else getattr(workload, "eval_period_steps", None)
    return Job(
        submission=submission,
        workload_name=name,
        workload=workload,
        tuning_ruleset=options.tuning_ruleset or "self",
        seed=options.rng_seed or 0,
        data_dir=data_dir,
        batch_size=batch_size,
        eval_batch_size=eval_batch_size,
        eval_period_steps=options.eval_period_steps or by_steps,
        eval_period_sec=options.eval_period_sec or workload.eval_period_time_sec,
        max_global_steps=options.max_global_steps or getattr(workload, "max_global_steps", None),
        save_checkpoints=options.save_checkpoints is not False,
        keeps_all_checkpoints=options.save_intermediate_checkpoints,
        stops_at_target=options.stop_at_target is not False,
        timed=bool(options.timed),
        loader_sec=options.loader_sec,
    )
