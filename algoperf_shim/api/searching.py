"""The function that searches hyperparameters: `tune`."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Any

from ..declaring import PathLike, option, takes
from ..errors import ShimError
from ..runner.launch.subjects import Subjects, load_workloads
from ..runner.plan.accepting import SubmissionLike, Workloads, submission_source
from ..runner.plan.objects import Given, Source
from ..runner.plan.options import NameOptions, Options, SpaceOptions
from ..runner.plan.run_configs import RunConfig, run_config_of
from ..runner.plan.search_space import Configuration
from ..runner.plan.settings_files import TUNING_SEED, read_settings_file
from ..runner.store.identity import stored_in
from ..runner.trial.progress import CRASHED
from ..tuner import ranges, sweep
from ..tuner.quasi_random import TRIAL_FRACTION
from ..tuner.search import Method, SearchResult
from ..tuner.spaces import Request
from .frames import Rows
from .running import SUBMISSION, WORKLOADS, LaunchedOptions

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass
class TuneArguments(LaunchedOptions, SpaceOptions, NameOptions):
    """These are the arguments of `tune`."""

    submission: SubmissionLike = option("nadamw", SUBMISSION, flag="submission_path")
    workloads: Workloads = option("suite", WORKLOADS)
    _: KW_ONLY
    experiment_dir: PathLike = "experiments/tune"
    rng_seed: int | None = TUNING_SEED
    search: Method = option(
        "quasi_random",
        "Search quasi-randomly, as for the tuned baseline, or by coordinate descent from the "
        "defaults, as `race` does.",
    )
    grid: bool = option(False, "Try each combination of feasible_points once.")
    batch_sizes: Sequence[int] = option(
        (), "Also search these batch sizes, each on as many examples."
    )
    stop_early: bool = option(True, "End trials that lag behind the earlier ones.")
    horizon: float = option(
        TRIAL_FRACTION, "Run each trial for this fraction of the step hint.", above=0, at_most=10**6
    )
    num_seeds: int = option(
        1,
        "Run each workload's five best configurations on so many seeds in all, and go by their "
        "mean.",
        above=0,
        at_most=1000,
    )
    on_plan: Callable[[sweep.Sweep], None] | None = option(
        None, "This function is called with the planned sweep, before the first trial.", flag=False
    )


@dataclasses.dataclass(frozen=True)
class Tuning(Rows):
    """The result of `tune` has a row for each trial.

    It is accepted wherever a submission is, and as a path it stands for tuned.json.
    """

    folder: Path
    findings: list[SearchResult] = dataclasses.field(repr=False)
    shared: Configuration  # The best single configuration.
    left_out: list[str]  # The algorithm's numbers that were not searched.
    source: Source = dataclasses.field(repr=False)

    def __fspath__(self) -> str:
        return str(self.folder / sweep.TUNED)

    @property
    def run_config(self) -> RunConfig:
        """Returns the submission with its tuned settings."""
        source = self.source
        if isinstance(source, Given):  # What the object refers to may have been edited since.
            source = Given(source.name, source.value)
        return RunConfig(source, read_settings_file(self.__fspath__()))

    def on(self, submission: SubmissionLike) -> "Tuning":
        """Returns the same configurations for another submission, such as an edited function."""
        return dataclasses.replace(self, source=submission_source(submission))


@takes(TuneArguments)
def tune(given: TuneArguments) -> Tuning:
    """Searches a submission's hyperparameters. The result has a row for each trial."""
    if not all(isinstance(size, int) and size > 0 for size in given.batch_sizes):
        raise ShimError(f"batch_sizes is {given.batch_sizes!r}. Give whole numbers above 0.")
    request = Request(
        method=given.search,
        batch_sizes=sorted(set(given.batch_sizes)),
        grid=given.grid,
        num_tuning_trials=given.num_tuning_trials,
        stop_early=given.stop_early,
        step_fractions=[given.horizon],
        num_seeds=given.num_seeds,
    )
    runner = given.runner(given.root)
    run_config = run_config_of(given.submission)
    plan = sweep.plan(
        label=given.experiment_name or run_config.label,
        run_config=run_config,
        workloads=load_workloads(given.workloads, given.data_dir),
        request=request,
        shared=Options.of(given),
        subjects=Subjects(),
    )
    if given.on_plan:
        given.on_plan(plan)
    with sweep.reserve_folders([plan], given.root, runner) as (plan,):
        findings = plan.run(runner)
        shared = plan.conclude(findings)
    rows: list[dict[str, Any]] = []
    for search_result in findings:
        search = search_result.search
        for trial in stored_in(search.folder):
            if trial.outcome and trial.outcome.ending == CRASHED:
                _LOG.warning("%s crashed. The same command runs it again.", trial.folder)
        for result in search_result.searched:
            found = {"validation": search.value_of(result), "finished": not result.fraction_left}
            is_best = result.configuration == search_result.best.configuration
            rows.append({"workload": search.name, **found, "best": is_best, **result.configuration})
    left_out = ranges.not_searched(plan.submission, plan.space)
    return Tuning(rows, plan.folder, findings, shared, left_out, plan.submission.source)
