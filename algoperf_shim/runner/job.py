"""A submission on a workload: what all of its trials have in common."""

import dataclasses
from collections.abc import Callable

from ml_collections import ConfigDict

from submissions.core.trial import SELF_TUNING_BUDGET

from .. import spec
from ..workloads import load_workload, prepare_data
from .loading import LoadedSubmission, check_divisible

# Gets the step and the result of an evaluation. It returns why the trial should end, if it should.
Referee = Callable[[int, dict[str, float]], str | None]


@dataclasses.dataclass(frozen=True)
class Job:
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
    referee: Referee | None = None  # If set, it ends a trial, and reaching the target does not.
    loader_sec: float | None = None  # If set, the loader takes so long for a batch.

    @property
    def budget(self) -> float:
        return budget_of(self.workload, self.tuning_ruleset)


def budget_of(workload: spec.Workload, ruleset: str) -> float:
    return (SELF_TUNING_BUDGET if ruleset == "self" else 1) * workload.max_allowed_runtime_sec


def set_fact(workload: spec.Workload, name: str, value: float) -> None:
    """Changes a fact such as `step_hint`, which an official workload has as a property."""
    cls = type(workload)
    if isinstance(getattr(cls, name, None), property):
        workload.__class__ = type(cls.__name__, (cls,), {name: value, "__module__": cls.__module__})
    setattr(workload, name, value)


def rescaled(steps: float, batch_size: int, new_batch_size: int) -> int:
    """The steps that read as many examples at the new size."""
    return max(int(steps * batch_size / new_batch_size), 1)


def make_job(config: ConfigDict, submission: LoadedSubmission) -> Job:
    """Loads the workload and its data, so that any problem shows before a folder is touched."""
    name, workload = load_workload(config.workload)
    if config.step_hint:
        set_fact(workload, "step_hint", config.step_hint)
        if getattr(workload, "max_global_steps", None):
            set_fact(workload, "max_global_steps", config.step_hint)
    batch_size = config.batch_size or submission.batch_size(name, workload)
    eval_batch_size = submission.eval_batch_size(name, workload)
    check_divisible(batch_size, "batch size", "Choose another with --batch_size.")
    by_steps = None if config.eval_period_sec else getattr(workload, "eval_period_steps", None)
    return Job(
        submission=submission,
        workload_name=name,
        workload=workload,
        tuning_ruleset=config.tuning_ruleset,
        seed=config.rng_seed,
        data_dir=prepare_data(workload, config.data_dir),
        batch_size=batch_size,
        eval_batch_size=eval_batch_size,
        eval_period_steps=config.eval_period_steps or by_steps,
        eval_period_sec=config.eval_period_sec or workload.eval_period_time_sec,
        max_global_steps=config.max_global_steps or getattr(workload, "max_global_steps", None),
        save_checkpoints=config.save_checkpoints,
        loader_sec=config.loader_sec,
    )
