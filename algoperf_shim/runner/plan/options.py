"""The options of a trial, which travel in this one form from a command to its worker."""

import dataclasses
import numbers
from typing import Any, Literal, Self

from ...errors import ShimError, did_you_mean

Ruleset = Literal["self", "external"]

_COUNTS = ("num_tuning_trials", "max_global_steps", "batch_size", "step_hint", "eval_period_steps")


@dataclasses.dataclass(kw_only=True)
class Options:
    """Those that the official runner has keep its names. `None` is decided later, or not used."""

    workload: str = "digits"
    submission_path: str = "submissions/nadamw.py"
    framework: str = "jax"
    tuning_ruleset: str | None = None
    tuning_search_space: str | None = None
    num_tuning_trials: int | None = None
    hparam_start_index: int | None = None
    hparam_end_index: int | None = None
    hparams: dict[str, Any] = dataclasses.field(default_factory=dict)
    experiment_dir: str = "experiments"
    experiment_name: str | None = None
    data_dir: str | None = None
    max_global_steps: int | None = None
    batch_size: int | None = None
    step_hint: int | None = None
    eval_period_steps: int | None = None
    eval_period_sec: float | None = None
    loader_sec: float | None = None
    rng_seed: int | None = None
    stop_at_target: bool | None = None
    resume_last_run: bool = False
    overwrite: bool = False
    save_checkpoints: bool = True
    save_intermediate_checkpoints: bool = False
    use_wandb: bool = False
    tuned_with: int | None = None  # The trials of the search that found `hparams`.

    def __post_init__(self) -> None:
        for name in _COUNTS:
            count = getattr(self, name)
            if count is not None and not (isinstance(count, numbers.Integral) and int(count) > 0):
                raise ShimError(f"{name} is {count!r}. Give a whole number above 0.")
        if self.tuning_ruleset not in (None, "self", "external"):
            raise ShimError(f'The ruleset is {self.tuning_ruleset!r}. Give "self" or "external".')
        if self.resume_last_run and self.overwrite:
            raise ShimError("--resume_last_run and --overwrite contradict each other. Keep one.")
        if self.eval_period_steps and self.eval_period_sec:
            raise ShimError("--eval_period_steps and --eval_period_sec are alternatives. Keep one.")

    def but(self, **changes: Any) -> Self:
        """Returns a copy with those changes that are not `None`. A path becomes text."""
        for name in changes.keys() - vars(self).keys():
            raise ShimError(f"There is no option {name!r}.{did_you_mean(name, vars(self))}")
        given: dict[str, Any] = {
            k: str(v) if hasattr(v, "__fspath__") else v for k, v in changes.items()
        }
        return dataclasses.replace(self, **{k: v for k, v in given.items() if v is not None})
