"""The functions that train with given configurations: `run` and `study`."""

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any

from ..declaring import PathLike, option, options_in, takes
from ..errors import ShimError
from ..results.marks import TUNED_ON_OTHER_CODE
from ..runner.launch import study as studies
from ..runner.launch.experiment import Experiment, OnTrial, replayed, run_experiment, silent
from ..runner.launch.launchers import Launch, LaunchOptions, Runner
from ..runner.launch.subjects import LoadedWorkload, load_workloads
from ..runner.plan.accepting import (
    SubmissionLike,
    Submissions,
    WorkloadLike,
    Workloads,
    workload_source,
)
from ..runner.plan.loading import load_workload
from ..runner.plan.options import (
    BudgetOptions,
    Options,
    RunOptions,
    ScoringOptions,
    SpaceOptions,
    TrialOptions,
)
from ..runner.plan.run_configs import RunConfig, run_config_of, run_configs_of, without_labels
from ..runner.plan.search_space import Configuration
from ..runner.plan.settings_files import BASELINE
from ..runner.store.dashboard import require_wandb
from ..runner.trial.progress import CRASHED, Outcome
from .frames import Rows

_OFFICIAL_TRIALS = 5

SUBMISSION = (
    "Name the submission by a built-in name, a name such as optax.lion, a .py file or a settings "
    "file. In Python it may also be a Submission, a build function, or a function that returns an "
    "optax optimizer."
)
SUBMISSIONS = (
    "Name the submissions by built-in names, names such as optax.lion, .py files or settings "
    "files. `all` stands for the built-in ones. LABEL=NAME renames one, and so does a mapping from "
    "labels in Python."
)
WORKLOADS = (
    "Name the workloads by built-in names, FILE.py or FILE.py:NAME. A group, such as suite or zoo, "
    "stands for all its workloads. In Python they may be objects, and a mapping gives them names."
)


@dataclasses.dataclass
class RunArguments(RunOptions):
    """These are the arguments of `run`."""

    submission: SubmissionLike = option("nadamw", SUBMISSION, flag="submission_path")
    workload: WorkloadLike = option(
        "digits",
        "Name the workload by FILE.py, FILE.py:NAME or a built-in name, which may have options as "
        "in small_lm:width=128. In Python it may also be the object.",
    )
    _: KW_ONLY
    replay_from: PathLike | None = option(None, "Go on from this checkpoint, as a new experiment.")
    on_trial: OnTrial | None = option(
        None,
        "It is called as each trial starts, and returns what to call after each step.",
        flag=False,
    )


@dataclasses.dataclass(frozen=True)
class Run(Rows):
    """The result of `run` has a row for each trial."""

    experiment: Experiment


@takes(RunArguments)
def run(given: RunArguments) -> Run:
    """Trains in this process. The result has a row for each trial."""
    options = Options.of(given, workload=workload_source(given.workload))
    options = single_options(run_config_of(given.submission), options)
    with contextlib.ExitStack() as stack:
        if given.replay_from:
            options = stack.enter_context(replayed(Path(given.replay_from).expanduser(), options))
        done = run_experiment(options, given.on_trial or silent)
    rows = [
        {"trial": number, **_row(done.folder / f"trial_{number}", configuration, outcome)}
        for number, (configuration, outcome) in done.trials.items()
    ]
    mark = {"tuned_on_other_code": True} if options.tuned_on_other_code else {}
    return Run([row | mark for row in rows], done)


def single_options(run_config: RunConfig, options: Options) -> Options:
    """Returns the options of a single run, with the tuned hyperparameters if there are any."""
    if not run_config.is_configured:
        return options.but(submission_path=run_config.source)
    if options.tuning_search_space or options.tuning_ruleset == "external":
        raise ShimError(
            "What is already tuned runs one trial. Remove the flags of external tuning."
        )
    name, workload = load_workload(options.workload)
    run_config.check_workloads([name])
    found = run_config.options(options, name, workload)
    found.num_tuning_trials = options.num_tuning_trials
    has_own_size = found.batch_size and not (options.batch_size or options.step_hint)
    return studies.in_examples(found, name, workload) if has_own_size else found


def _row(folder: Path, configuration: Configuration | None, outcome: Outcome) -> dict[str, Any]:
    hparams = {f"hparam/{key}": value for key, value in (configuration or {}).items()}
    return {**dataclasses.asdict(outcome), "folder": str(folder), **hparams}


@dataclasses.dataclass(kw_only=True)
class LaunchedOptions(TrialOptions, LaunchOptions):
    """Every command that runs many trials takes these options."""

    launch: Launch | None = option(
        None, "The arguments on where trials run, as one object for several calls.", flag=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, declared in options_in(LaunchOptions).items():
            if self.launch and getattr(self, name) == declared.default:
                setattr(self, name, getattr(self.launch, name))
        if self.save_checkpoints is None:  # A time limit or a preemption must cost no trial.
            self.save_checkpoints = self.launcher == "slurm"
        if self.use_wandb:
            require_wandb()

    @property
    def root(self) -> Path:
        """Returns the experiment folder as a path."""
        return Path(self.experiment_dir).expanduser()


@dataclasses.dataclass(kw_only=True)
class SeededOptions(LaunchedOptions, BudgetOptions):
    """These options belong to the commands that repeat their trials over seeds."""

    num_studies: int = option(
        3, "Repeat everything so often, each time with the next seed.", above=0, at_most=1000
    )


@dataclasses.dataclass
class StudyArguments(SeededOptions, SpaceOptions, ScoringOptions):
    """These are the arguments of `study`."""

    submissions: Submissions = option((BASELINE, "nadamw"), SUBMISSIONS)
    workloads: Workloads = option("suite", WORKLOADS)
    _: KW_ONLY
    experiment_dir: PathLike = "experiments/study"
    max_steps_factor: float = option(
        1, "End trials at this multiple of the step hint.", above=0, at_most=10**6
    )
    batch_size: int | Mapping[str, int] | None = option(
        None,
        "Use this batch size. LABEL:SIZE, or in Python a mapping, sets it for one submission. The "
        "step hint is scaled to keep its number of examples.",
    )


@dataclasses.dataclass(frozen=True)
class Study(Rows):
    """The result of `study` has a row for each trial."""

    folder: Path
    failures: list[str]
    labels: dict[str, str]  # For each label that was asked for, the one that its trials have.


class TrialsFailed(ShimError):
    """Some trials crashed or were refused. `study` has the rest."""

    status = 1  # The exit status of the command.

    def __init__(self, study: Study) -> None:
        super().__init__("\n".join(study.failures))
        self.study = study


@takes(StudyArguments)
def study(given: StudyArguments) -> Study:
    """Runs submissions × workloads × seeds. The result has a row for each trial.

    If a trial crashes, all others run first, and then it raises `TrialsFailed`.
    """
    if given.max_global_steps and given.max_steps_factor != 1:
        raise ShimError("--max_global_steps and --max_steps_factor are alternatives. Keep one.")
    sizes = given.batch_size if isinstance(given.batch_size, Mapping) else {"": given.batch_size}
    options = Options.of(
        given,
        hparams=without_labels(given.hparams),
        batch_size=sizes.get(""),
        tuning_ruleset=given.tuning_ruleset or "self",
        timed=given.stop_at_target is not False if given.timed is None else given.timed,
    )
    if options.tuning_ruleset == "external":
        options.num_tuning_trials = options.num_tuning_trials or _OFFICIAL_TRIALS
    runner = given.runner(given.root)
    run_configs = run_configs_of(given.submissions, given.hparams, sizes)
    workloads = load_workloads(given.workloads, given.data_dir)
    return run_study(run_configs, workloads, given, options, runner, given.max_steps_factor)


def run_study(
    run_configs: Mapping[str, RunConfig],
    workloads: Mapping[str, LoadedWorkload],
    given: SeededOptions,
    options: Options,
    runner: Runner,
    max_steps_factor: float = 1,
) -> Study:
    """Runs every run configuration on every workload and seed, or raises `TrialsFailed`."""
    seeds = range(given.rng_seed or 0, (given.rng_seed or 0) + given.num_studies)
    cells = studies.plan(run_configs, workloads, seeds, max_steps_factor, options)
    results, failures = studies.run(cells, given.root, runner)
    rows = []
    for cell, place, ended in results:
        names = {"submission": place.label, "workload": place.workload}
        if cell.options.tuned_on_other_code:
            names["note"] = TUNED_ON_OTHER_CODE
        for trial, folder, outcome in ended:
            numbers = {"seed": trial.identity.seed, "trial": int(folder.name.split("_")[1])}
            rows.append(names | numbers | _row(folder, trial.configuration, outcome))
            if outcome.ending == CRASHED:
                failures.append(f"{folder} crashed. The same command runs it again.")
    done = Study(rows, given.root, failures, {x.cell.label: x.place.label for x in results})
    if failures:
        raise TrialsFailed(done)
    return done
