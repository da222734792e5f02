"""The options of a trial, which travel in one form from a command to its worker.

Those that the official runner has keep its names. `None` is decided later, or is not used.
"""

import dataclasses
from typing import Any, Literal, Self

from ...declaring import Declared, PathLike, option, options_in
from ...errors import ShimError
from ...files import JsonObject
from .objects import Source

Ruleset = Literal["self", "external"]

MOST_TRIALS = 10_000


@dataclasses.dataclass(kw_only=True)
class TrialOptions(Declared):
    """Every command that trains takes these options."""

    hparams: dict[str, Any] = option(
        None,
        "Set these hyperparameters in every trial. From the shell, each is KEY=VALUE, where VALUE "
        "is read as JSON or else as text. Among several submissions, LABEL:KEY applies to one.",
        flag="hparam",
    )
    experiment_dir: PathLike = option("experiments", "Write the trials into this folder.")
    data_dir: PathLike | None = option(
        None, "Read the data from this folder. Without it, the data is downloaded into a cache."
    )
    rng_seed: int | None = option(
        None,
        "Use this seed, or count several up from it. The default is 0, or 100 for a search.",
        at_least=0,
        at_most=2**32 - 1001,
    )
    save_checkpoints: bool | None = option(
        None,
        "Save a checkpoint at each evaluation, so that an interrupted trial goes on. It is the "
        "default for `run` and on Slurm.",
    )
    save_intermediate_checkpoints: bool = option(
        False, "Keep every checkpoint, and not only the last two."
    )
    use_wandb: bool = option(False, "Also log each trial to Weights & Biases, as a run of its own.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hparams = {} if self.hparams is None else self.hparams
        if not (isinstance(self.hparams, dict) and all(isinstance(k, str) for k in self.hparams)):
            raise ShimError('hparams must be a mapping, such as {"learning_rate": 0.01}.')
        if self.save_intermediate_checkpoints:
            if self.save_checkpoints is False:
                raise ShimError("--save_intermediate_checkpoints needs --save_checkpoints.")
            self.save_checkpoints = True


@dataclasses.dataclass(kw_only=True)
class SpaceOptions(Declared):
    """These options choose which configurations of a search space run."""

    tuning_search_space: PathLike | None = option(
        None,
        "Read the search space from this JSON file. The default is the one that comes with the "
        "submission. For `tune`, it is ranges around the submission's defaults.",
    )
    num_tuning_trials: int | None = option(
        None,
        "Try so many configurations. The default is 1 for `run`, 5 for a study under external "
        "tuning, and from 24 to 48 for a search.",
        above=0,
        at_most=MOST_TRIALS,
    )


@dataclasses.dataclass(kw_only=True)
class NameOptions(Declared):
    """This option names an experiment."""

    experiment_name: str | None = option(
        None,
        "Name the experiment. The default is the submission's name, numbered if that is taken.",
    )


@dataclasses.dataclass(kw_only=True)
class BudgetOptions(Declared):
    """These options set how long a trial is, and when it is evaluated."""

    max_global_steps: int | None = option(
        None, "End each trial at this step, wherever its schedule is by then.", above=0
    )
    step_hint: int | None = option(
        None, "Let schedules span so many steps, in place of the workload's step hint.", above=0
    )
    eval_period_steps: int | None = option(None, "Evaluate every so many steps.", above=0)
    eval_period_sec: float | None = option(None, "Evaluate every so many seconds.", at_least=1e-3)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eval_period_steps and self.eval_period_sec:
            raise ShimError("--eval_period_steps and --eval_period_sec are alternatives. Keep one.")


@dataclasses.dataclass(kw_only=True)
class ScoringOptions(Declared):
    """These options set the rules under which a trial is scored."""

    tuning_ruleset: Ruleset | None = option(
        None,
        "Run under this ruleset. A study is self-tuning by default. Otherwise the default is "
        "external if there is a search space, and else self.",
    )
    stop_at_target: bool | None = option(
        None, "End a trial at its target, which is the default. `compare` needs it to be off."
    )
    timed: bool | None = option(
        None,
        "Let each trial compile afresh, without any cache, so that its time can be scored. It is "
        "the default for a study that stops at its targets.",
    )


@dataclasses.dataclass(kw_only=True)
class RunOptions(TrialOptions, SpaceOptions, NameOptions, BudgetOptions, ScoringOptions):
    """These are the options of the command `run`."""

    framework: Literal["jax"] = option("jax", "The shim runs JAX only.")
    hparam_start_index: int | None = option(
        None,
        "Start at the search space's configuration of this index, counted from 0.",
        at_least=0,
        at_most=MOST_TRIALS,
    )
    hparam_end_index: int | None = option(
        None,
        "Stop before the search space's configuration of this index.",
        at_least=0,
        at_most=MOST_TRIALS,
    )
    batch_size: int | None = option(
        None, "Use this batch size in place of the submission's.", above=0
    )
    loader_sec: float | None = option(
        None,
        "Slow the training data down to one batch in so many seconds, delivered in bursts.",
        at_least=0,
        at_most=3600,
    )
    resume_last_run: bool = option(False, "Continue an existing experiment.")
    overwrite: bool = option(False, "Replace an existing experiment.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resume_last_run and self.overwrite:
            raise ShimError("--resume_last_run and --overwrite contradict each other. Keep one.")


@dataclasses.dataclass(kw_only=True)
class Options(RunOptions):
    """These options hold all that one trial runs with, besides its configuration."""

    submission_path: Source = option("nadamw", "The submission.", flag=False)
    workload: Source = option("digits", "The workload.", flag=False)
    tuned_with: int | None = option(None, "How many trials chose `hparams`.", flag=False)
    tuned_on_other_code: bool = option(
        False, "Whether those trials ran another version of the submission.", flag=False
    )

    @classmethod
    def of(cls, arguments: Declared, **changes: Any) -> Self:
        """Returns the trial options among a command's arguments, with `changes` applied."""
        own = options_in(RunOptions)
        shared = {name: value for name, value in vars(arguments).items() if name in own}
        return cls(**(shared | changes))

    def but(self, **changes: Any) -> Self:
        """Returns a copy with those changes that are not `None`."""
        return dataclasses.replace(self, **{k: v for k, v in changes.items() if v is not None})

    def as_flags(self) -> JsonObject:
        """Returns the options as they are logged, with a description in place of an object."""
        described = {"submission_path": str(self.submission_path), "workload": str(self.workload)}
        return vars(self) | described
