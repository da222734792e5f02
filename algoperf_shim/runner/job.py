"""A submission on a workload: what all of its trials have in common."""

import dataclasses

from ml_collections import ConfigDict

from submissions.core.trial import SELF_TUNING_BUDGET

from .. import spec
from ..workloads import load_workload, prepare_data
from .loading import LoadedSubmission, check_divisible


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

    @property
    def budget(self) -> float:
        return budget_of(self.workload, self.tuning_ruleset)


def budget_of(workload: spec.Workload, ruleset: str) -> float:
    return (SELF_TUNING_BUDGET if ruleset == "self" else 1) * workload.max_allowed_runtime_sec


def make_job(config: ConfigDict, submission: LoadedSubmission) -> Job:
    """Loads the workload and its data, so that any problem shows before a folder is touched."""
    name, workload = load_workload(config.workload)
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
    )
