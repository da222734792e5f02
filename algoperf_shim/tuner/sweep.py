"""A sweep tunes one submission on several workloads, and writes the settings files."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from ..errors import ShimError
from ..files import read_json, write_json
from ..runner.launch.launchers import Runner
from ..runner.launch.released import Candidate, adopt
from ..runner.launch.subjects import LoadedWorkload, Subjects
from ..runner.launch.tasks import Task
from ..runner.plan.job import check_batch_size
from ..runner.plan.loading import LoadedSubmission
from ..runner.plan.options import Options
from ..runner.plan.run_configs import RunConfig, check_label
from ..runner.plan.search_space import Configuration, SearchSpace, overridden
from ..runner.plan.settings_files import FINISH_BY_CLOCK, SettingsFile, TunedSettings
from ..runner.store.folders import claim
from ..runner.store.labels import Place, TrialGroup
from ..runner.store.records import higher_is_better
from ..runner.store.reservations import reserved
from . import selection, spaces
from .ranges import BATCH_SIZE
from .search import Objective, Search, SearchResult, hparams_of
from .spaces import Request

TUNED, SHARED, FIVE_CONFIGURATIONS = "tuned.json", "shared.json", "five_points.json"

_MARK = "search.json"


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A sweep holds the searches of one submission, for each workload and seed.

    Attributes:
        searches: For each workload, one search for each seed. Those after the first only run the
            first one's best configurations again.
        folder: Where the settings files go. `reserve_folders` fills it in.
    """

    label: str
    submission: LoadedSubmission
    workloads: Mapping[str, LoadedWorkload]
    searches: Mapping[str, Sequence[Search]]
    folder: Path = Path()

    @property
    def first_searches(self) -> list[Search]:
        """Returns the search on the first seed for each workload."""
        return [own[0] for own in self.searches.values()]

    @property
    def space(self) -> SearchSpace:
        """Returns the search space, which all workloads share."""
        return self.first_searches[0].space

    def run(self, runner: Runner) -> list[SearchResult]:
        """Runs the sweep, and returns a result for each workload.

        It searches each workload, tries every winner on the other workloads, and then runs each
        workload's best configurations on the further seeds.
        """
        found = run_searches(self.first_searches, runner)
        winners = selection.candidates(
            self.space, [search_result.best.configuration for search_result in found]
        )
        found = run_searches(
            [dataclasses.replace(search, transferred=winners) for search in self.first_searches],
            runner,
        )
        again = [
            dataclasses.replace(
                search,
                space=SearchSpace([result.configuration for result in search_result.finalists]),
                trial_budget=None,
                stop_early=False,
            )
            for search_result in found
            for search in self.searches[search_result.search.name][1:]
        ]
        further_seeds = run_searches(again, runner)
        return [
            dataclasses.replace(
                search_result,
                further_seeds=[
                    x.searched for x in further_seeds if x.search.name == search_result.search.name
                ],
            )
            for search_result in found
        ]

    def conclude(self, findings: Sequence[SearchResult]) -> Configuration:
        """Writes the settings files, and returns the best configuration for all workloads."""
        table = [search_result.searched + search_result.transferred for search_result in findings]
        shared = (
            selection.best_for_all(table) if len(findings) > 1 else findings[0].best.configuration
        )
        clock = {FINISH_BY_CLOCK: True} if self.submission.definition else {}
        configurations = [
            hparams_of(configuration) for configuration in selection.covering(table, shared)
        ]
        self._write(
            FIVE_CONFIGURATIONS, [clock | configuration for configuration in configurations]
        )
        source = str(self.submission.source)
        first = self.first_searches[0]
        steps = max(search.steps for search in self.first_searches)
        settings_file = SettingsFile(
            name=f"{self.folder.name}_shared",
            submission_path=(
                os.path.relpath(source, self.folder.resolve()) if source.endswith(".py") else source
            ),
            tuning_seed=first.options.rng_seed,
            tuning_search_space=FIVE_CONFIGURATIONS,
            tuned_code=first.subject.code.digest,
            **msgspec.structs.asdict(_tuned_settings(shared, sum(map(len, table)), steps)),
        )
        self._write(SHARED, msgspec.to_builtins(settings_file))
        settings_file.name = f"{self.folder.name}_tuned"
        settings_file.workloads = {
            x.search.name: _tuned_settings(x.best.configuration, x.trials, x.search.steps)
            for x in findings
        }
        self._write(TUNED, msgspec.to_builtins(settings_file))
        return shared

    def _write(self, name: str, content: object) -> None:
        """Writes a JSON file. A different earlier version is kept as a hidden file beside it."""
        path = self.folder / name
        earlier = read_json(path) if path.exists() else content
        if earlier != content:
            write_json(self.folder / f".earlier_{name}", earlier)
        write_json(path, content)


def _tuned_settings(configuration: Configuration, trials: int, steps: int) -> TunedSettings:
    size = configuration.get(BATCH_SIZE)
    return TunedSettings(
        hparams=hparams_of(configuration), batch_size=size, tuning_trials=trials, tuning_steps=steps
    )


def run_searches(searches: Sequence[Search], runner: Runner) -> list[SearchResult]:
    """Runs the trials that the searches still lack, and returns each search's result."""
    tasks = [Task(search.subject, search) for search in searches]
    if any(task.status().pending for task in tasks) and (task_errors := runner(tasks)):
        raise ShimError("\n".join(task_errors))
    findings = []
    for search, task in zip(searches, tasks, strict=True):
        findings.append(search.follow(task.results.result_of))
        if not all(search_result.finalists for search_result in findings[-1].by_budget):
            _, folder, outcome = task.status().ended[0]
            raise ShimError(
                f"No trial of {search.title} came to a result. The first one's ending is "
                f"{outcome.ending!r}; see {folder}. {outcome.message} Mend the cause, and run the "
                "same command again."
            )
    return findings


def plan(
    label: str,
    run_config: RunConfig,
    workloads: Mapping[str, LoadedWorkload],
    request: Request,
    shared: Options,
    subjects: Subjects,
) -> Sweep:
    """Returns the checked sweep of one submission, without running or writing anything."""
    check_label(label)
    submission = subjects.submission(run_config.source)
    start = dict[str, object]()
    options = shared.but(
        submission_path=run_config.source,
        hparams=overridden(shared.hparams, run_config.hparams, submission.field_names),
        tuning_ruleset="external",
        stop_at_target=False,
        timed=False,
    )
    only = next(iter(workloads.values())) if len(workloads) == 1 else None
    if settings_file := run_config.settings_file_for(only and only.name, only and only.workload):
        # The search starts from that configuration, and keeps its other hyperparameters.
        tuned = settings_file.settings_on(submission, only and only.name)
        start = tuned.hparams or {}
        if tuned.batch_size and not request.batch_sizes:
            request = dataclasses.replace(request, batch_sizes=[tuned.batch_size])
    models = [loaded.workload for loaded in workloads.values()]
    space = spaces.checked_space(request, options, start, submission, models)
    searches = {}
    for name, loaded in sorted(workloads.items()):
        workload = loaded.workload
        if (higher := higher_is_better(workload)) is None:
            raise ShimError(
                f"{name} does not show whether its metric should be high or low. Let its "
                "has_reached_validation_target read validation/TARGET_METRIC_NAME alone."
            )
        check_batch_size(max(request.batch_sizes, default=1), workload)
        *smaller, steps = request.budgets_on(workload)
        size = submission.batch_size(name, workload)
        first = Search(
            name=name,
            subject=subjects.of(run_config.source, loaded),
            options=options.but(workload=loaded.source, step_hint=steps, batch_size=size),
            space=space,
            objective=Objective(workload.target_metric_name, higher, by_loss=request.by_loss),
            method=request.method,
            trial_budget=request.num_tuning_trials,
            stop_early=request.stop_early and request.method != "coordinate",
            start=spaces.defaults_in(
                space, submission, start, workload, total_steps=smaller[0] if smaller else steps
            ),
            smaller_steps=smaller,
        )
        seeds = range(options.rng_seed or 0, (options.rng_seed or 0) + request.num_seeds)
        searches[name] = [
            dataclasses.replace(first, options=first.options.but(rng_seed=seed)) for seed in seeds
        ]
    return Sweep(label, submission, workloads, searches)


@contextlib.contextmanager
def reserve_folders(sweeps: Sequence[Sweep], root: Path, runner: Runner) -> Iterator[list[Sweep]]:
    """Reserves a folder for each sweep, and yields the sweeps with their folders filled in."""
    candidates = []
    for sweep in sweeps:
        folder = root / sweep.label
        if any(folder.glob("[!.]*")) and not (folder / _MARK).exists():
            raise ShimError(f"{folder} holds something else. Choose another --experiment_name.")
        candidates += [
            Candidate(sweep.label, sweep.workloads[x.name], x.subject, x.options)
            for x in sweep.first_searches
        ]
    earlier_names = adopt(root, candidates, runner)
    wanted = {
        id(search): TrialGroup(
            label=sweep.label,
            workload=name,
            identity=search.trial_at(search.start).identity,
            earlier_names=earlier_names.get(name, ()),
        )
        for sweep in sweeps
        for name, searches in sweep.searches.items()
        for search in searches
    }
    with reserved(root, list(wanted.values())) as places, contextlib.ExitStack() as stack:
        found = []
        for sweep in sweeps:
            searches = {
                name: [_in_place(search, places[wanted[id(search)]], root) for search in own]
                for name, own in sweep.searches.items()
            }
            folder = next(iter(searches.values()))[0].folder.parents[1]
            stack.enter_context(claim(folder, resume=True, overwrite=False))
            write_json(folder / _MARK, {"submission": sweep.submission.name})
            found.append(dataclasses.replace(sweep, searches=searches, folder=folder))
        yield found


def _in_place(search: Search, place: Place, root: Path) -> Search:
    return dataclasses.replace(
        search,
        title=f"{place.label} on {place.workload}, seed {search.options.rng_seed}",
        folder=place.folder(root),
        options=search.options.but(experiment_name=f"{place.label}/study_{place.study}"),
    )
