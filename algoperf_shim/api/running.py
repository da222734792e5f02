"""The functions that train: `run`, `study` and `tune`."""

import dataclasses
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from ..errors import ShimError
from ..runner.launch import study as studies
from ..runner.launch.experiment import Experiment, OnTrial, replayed, run_experiment, silent
from ..runner.launch.launchers import Launch
from ..runner.plan.entrants import Entrant, entrants_of
from ..runner.plan.options import Options, Ruleset
from ..runner.plan.presets import TUNING_SEED, is_preset, preset_of
from ..runner.plan.search_space import Point
from ..runner.store.dashboard import require_wandb
from ..runner.trial.progress import CRASHED, Outcome
from ..tuner import campaign, ranges
from ..tuner.procedure import HORIZON
from ..workloads import load_workload
from .frames import PathLike, Rows, listed

_LOG = logging.getLogger(__name__)
_OFFICIAL_TRIALS = 5
_HERE = Launch()


class Keys(TypedDict, total=False):
    """What all three take. Each means what the flag of its name does, and `hparams` `--hparam`."""

    hparams: Mapping[str, Any]
    tuning_search_space: PathLike
    num_tuning_trials: int
    experiment_dir: PathLike
    data_dir: PathLike
    rng_seed: int
    save_checkpoints: bool
    save_intermediate_checkpoints: bool
    use_wandb: bool


class StudyKeys(Keys, total=False):
    tuning_ruleset: Ruleset
    max_global_steps: int
    eval_period_steps: int
    eval_period_sec: float
    stop_at_target: bool


class TuneKeys(Keys, total=False):
    experiment_name: str


class RunKeys(StudyKeys, TuneKeys, total=False):
    framework: str
    hparam_start_index: int
    hparam_end_index: int
    batch_size: int
    step_hint: int
    loader_sec: float
    resume_last_run: bool
    overwrite: bool


def options_from(keys: Mapping[str, Any], kind: Any, **defaults: Any) -> Options:
    if unknown := keys.keys() - kind.__optional_keys__:
        others = ", ".join(sorted(kind.__optional_keys__))
        raise ShimError(f"{min(unknown)} is no argument here. The others are {others}.")
    options = Options(**defaults).but(**keys)
    if keys.get("save_checkpoints") is None and options.save_intermediate_checkpoints:
        options.save_checkpoints = True
    if options.save_intermediate_checkpoints and not options.save_checkpoints:
        raise ShimError("--save_intermediate_checkpoints needs --save_checkpoints.")
    if options.use_wandb:
        require_wandb()
    return options.but(hparams=dict(options.hparams))


def with_preset(options: Options) -> Options:
    """If the submission is a tuned point, the options become those of its one trial."""
    if not is_preset(options.submission_path):
        return options
    if options.tuning_search_space or options.tuning_ruleset == "external":
        raise ShimError(
            "What is already tuned runs one trial. Remove the flags of external tuning."
        )
    name, workload = load_workload(options.workload)
    preset_of(options.submission_path, name, workload).check_workloads([name])
    found = Entrant(options.submission_path).options(options, name, workload)
    found.num_tuning_trials = options.num_tuning_trials
    has_own_size = found.batch_size and not (options.batch_size or options.step_hint)
    return studies.in_examples(found, name, workload) if has_own_size else found


def _row(folder: Path, point: Point | None, outcome: Outcome) -> dict[str, Any]:
    keys = {f"hparam/{key}": value for key, value in (point or {}).items()}
    return {**dataclasses.asdict(outcome), "folder": str(folder), **keys}


@dataclasses.dataclass(frozen=True)
class Run(Rows):
    experiment: Experiment


def run(
    submission: PathLike = "nadamw",
    workload: PathLike = "digits",
    *,
    replay_from: PathLike | None = None,
    on_trial: OnTrial = silent,
    **keys: Unpack[RunKeys],
) -> Run:
    """Trains in this process. The result has a row for each trial.

    Args:
        submission: A name, a .py file or a settings file.
        workload: A name, FILE.py or FILE.py:NAME.
        replay_from: A checkpoint, from which a copy of its trial goes on as a new experiment.
        on_trial: Is called as each trial starts, and returns what to call after each step.
        **keys: The other flags of the command.
    """
    subject = {"submission_path": os.fspath(submission), "workload": os.fspath(workload)}
    options = with_preset(options_from(keys, RunKeys, **subject))
    if replay_from:
        options = replayed(Path(replay_from).expanduser(), options)
    done = run_experiment(options, on_trial)
    rows = [{"trial": n, **_row(done.folder / f"trial_{n}", *x)} for n, x in done.trials.items()]
    return Run(rows, done)


@dataclasses.dataclass(frozen=True)
class Study(Rows):
    folder: Path
    failures: list[str]


class TrialsFailed(ShimError):
    """Some trials crashed or were refused. `study` has the rest."""

    status = 1  # The command's.

    def __init__(self, study: Study) -> None:
        super().__init__("\n".join(study.failures))
        self.study = study


def study(
    submissions: PathLike | Sequence[PathLike],
    workloads: PathLike | Sequence[PathLike] = "suite",
    *,
    num_studies: int = 3,
    max_steps_factor: float = 1,
    batch_size: int | Mapping[str, int] | None = None,
    launch: Launch = _HERE,
    **keys: Unpack[StudyKeys],
) -> Study:
    """Runs submissions × workloads × seeds. The result has a row for each trial.

    Args:
        submissions: Names, .py files or settings files, each perhaps after `LABEL=`.
        workloads: Names, groups or .py files.
        num_studies: The number of seeds, from `rng_seed` on.
        max_steps_factor: Trials end at this multiple of the step hint.
        batch_size: For all, or by label. The label "" stands for all.
        launch: Where the trials run.
        **keys: The other flags of the command. A key of `hparams` may begin with `LABEL:`.

    Raises:
        TrialsFailed: After all else has run, if a trial crashed.
    """
    sizes = dict(batch_size) if isinstance(batch_size, Mapping) else {"": batch_size or 0}
    hparams = keys.get("hparams") or {}
    entrants = entrants_of(listed(submissions), dict(hparams), sizes)
    keys["hparams"] = {key: value for key, value in hparams.items() if ":" not in key}
    options = study_options(keys, launch, "experiments/study").but(batch_size=sizes.get("") or None)
    return run_study(entrants, listed(workloads), num_studies, max_steps_factor, launch, options)


def study_options(keys: Mapping[str, Any], launch: Launch, folder: str) -> Options:
    saves = launch.launcher == "slurm"  # A time limit or a preemption must cost no trial.
    usual = {"experiment_dir": folder, "tuning_ruleset": "self", "rng_seed": 0}
    options = options_from(keys, StudyKeys, **usual, save_checkpoints=saves)
    if options.tuning_ruleset == "external":
        options.num_tuning_trials = options.num_tuning_trials or _OFFICIAL_TRIALS
    return options


def run_study(
    entrants: Mapping[str, Entrant],
    workloads: Sequence[str],
    num_studies: int,
    max_steps_factor: float,
    launch: Launch,
    options: Options,
) -> Study:
    if not (num_studies > 0 and max_steps_factor > 0):
        raise ShimError("num_studies and max_steps_factor must be above 0.")
    if options.max_global_steps and max_steps_factor != 1:
        raise ShimError("--max_global_steps and --max_steps_factor are alternatives. Keep one.")
    root, first = Path(options.experiment_dir).expanduser(), options.rng_seed or 0
    run_tasks = launch.runner(root)
    tasks = studies.plan(
        entrants, workloads, [*range(first, first + num_studies)], max_steps_factor, options
    )
    studies.prepare(tasks)
    rows, failures = [], run_tasks(tasks)
    for task in tasks:
        for number, outcome in task.outcomes().items():
            folder, workload = (
                task.folder / f"trial_{number}",
                task.folder.name.removesuffix("_jax"),
            )
            names = {"submission": task.folder.parts[-3], "workload": workload}
            rows.append(
                names
                | {
                    "seed": task.options.rng_seed,
                    "trial": number,
                    **_row(folder, task.trials[number].point, outcome),
                }
            )
            if outcome.ending == CRASHED:
                failures.append(f"{folder} crashed. The same command runs it again.")
    if failures:
        raise TrialsFailed(Study(rows, root, failures))
    return Study(rows, root, [])


@dataclasses.dataclass(frozen=True)
class Tuning(Rows):
    """It is a path too: that of tuned.json, which is accepted wherever a submission is."""

    folder: Path
    findings: list[campaign.Finding] = dataclasses.field(repr=False)
    shared: Point  # The best single point.
    left_out: list[str]  # The algorithm's numbers that were not searched.

    def __fspath__(self) -> str:
        return str(self.folder / campaign.TUNED)


def tune(
    submission: PathLike = "nadamw",
    workloads: PathLike | Sequence[PathLike] = "suite",
    *,
    grid: bool = False,
    batch_sizes: Sequence[int] = (),
    stop_early: bool = True,
    horizon: float = HORIZON,
    num_seeds: int = 1,
    launch: Launch = _HERE,
    on_plan: Callable[[campaign.Campaign], None] = lambda plan: None,
    **keys: Unpack[TuneKeys],
) -> Tuning:
    """Searches as the baseline was searched. The result has a row for each trial of the search.

    The arguments mean what the command's flags do. `on_plan` is called before the first trial.
    """
    if not (horizon > 0 and num_seeds > 0 and min(batch_sizes, default=1) > 0):
        raise ShimError("horizon, num_seeds and each batch size must be above 0.")
    usual = {"experiment_dir": "experiments/tune", "rng_seed": TUNING_SEED}
    usual |= {
        "submission_path": os.fspath(submission),
        "save_checkpoints": launch.launcher == "slurm",
    }
    options = options_from(keys, TuneKeys, **usual)
    run_tasks, budget = (
        launch.runner(Path(options.experiment_dir).expanduser()),
        options.num_tuning_trials,
    )
    sizes = sorted(set(batch_sizes))
    plan = campaign.plan(
        campaign.Request(listed(workloads), sizes, grid, budget, stop_early, horizon, num_seeds),
        options,
    )
    on_plan(plan)
    findings = plan.run(run_tasks)
    shared, rows = plan.conclude(findings), list[dict[str, Any]]()
    for finding in findings:
        course = finding.course
        for number in (n for n, x in course.outcomes().items() if x.ending == CRASHED):
            _LOG.warning(
                "%s/trial_%d crashed. The same command runs it again.", course.folder, number
            )
        for result in finding.searched:
            found = {"validation": course.value_of(result), "finished": not result.undone}
            is_best = result.point == finding.best.point
            rows.append({"workload": course.title, **found, "best": is_best, **result.point})
    return Tuning(
        rows, plan.folder, findings, shared, ranges.left_alone(plan.submission, plan.space)
    )
