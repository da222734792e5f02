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
from ..runner.plan.entrants import Entrant, check_label
from ..runner.plan.job import check_batch_size
from ..runner.plan.loading import LoadedSubmission
from ..runner.plan.options import Options
from ..runner.plan.presets import CLOCK_KEY, Preset, Setting
from ..runner.plan.search_space import Point, SearchSpace, overridden
from ..runner.store.folders import claim
from ..runner.store.labels import Place, Wanted
from ..runner.store.records import higher_is_better
from ..runner.store.reservations import reserved
from . import spaces, verdict
from .ranges import BATCH_SIZE
from .search import Finding, Objective, Search, hparams_of
from .spaces import Request

TUNED, SHARED, FIVE_POINTS = "tuned.json", "shared.json", "five_points.json"

_MARK = "search.json"


@dataclasses.dataclass(frozen=True)
class Campaign:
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

    def run(self, runner: Runner) -> list[Finding]:
        """Runs the sweep, and returns a result for each workload.

        It searches each workload, tries every winner on the other workloads, and then runs each
        workload's best configurations on the further seeds.
        """
        found = finished(self.first_searches, runner)
        winners = verdict.candidates(self.space, [finding.best.point for finding in found])
        found = finished(
            [dataclasses.replace(search, transferred=winners) for search in self.first_searches],
            runner,
        )
        again = [
            dataclasses.replace(
                search,
                space=SearchSpace([result.point for result in finding.finalists]),
                trial_budget=None,
                stop_early=False,
            )
            for finding in found
            for search in self.searches[finding.search.name][1:]
        ]
        repeats = finished(again, runner)
        return [
            dataclasses.replace(
                finding,
                repeats=[x.searched for x in repeats if x.search.name == finding.search.name],
            )
            for finding in found
        ]

    def conclude(self, findings: Sequence[Finding]) -> Point:
        """Writes the settings files, and returns the best configuration for all workloads."""
        table = [finding.searched + finding.transferred for finding in findings]
        shared = verdict.best_for_all(table) if len(findings) > 1 else findings[0].best.point
        clock = {CLOCK_KEY: True} if self.submission.definition else {}
        points = [hparams_of(point) for point in verdict.covering(table, shared)]
        self._write(FIVE_POINTS, [clock | point for point in points])
        source, first = str(self.submission.source), self.first_searches[0]
        steps = max(search.steps for search in self.first_searches)
        preset = Preset(
            name=f"{self.folder.name}_shared",
            submission_path=(
                os.path.relpath(source, self.folder.resolve()) if source.endswith(".py") else source
            ),
            tuning_seed=first.options.rng_seed,
            tuning_search_space=FIVE_POINTS,
            tuned_code=first.subject.code.digest,
            **msgspec.structs.asdict(_setting(shared, sum(map(len, table)), steps)),
        )
        self._write(SHARED, msgspec.to_builtins(preset))
        preset.name = f"{self.folder.name}_tuned"
        preset.workloads = {
            x.search.name: _setting(x.best.point, x.trials, x.search.steps) for x in findings
        }
        self._write(TUNED, msgspec.to_builtins(preset))
        return shared

    def _write(self, name: str, content: object) -> None:
        """Writes a JSON file. A different earlier version is kept as a hidden file beside it."""
        path = self.folder / name
        earlier = read_json(path) if path.exists() else content
        if earlier != content:
            write_json(self.folder / f".earlier_{name}", earlier)
        write_json(path, content)


def _setting(point: Point, trials: int, steps: int) -> Setting:
    size = point.get(BATCH_SIZE)
    return Setting(
        hparams=hparams_of(point), batch_size=size, tuning_trials=trials, tuning_steps=steps
    )


def finished(searches: Sequence[Search], runner: Runner) -> list[Finding]:
    """Runs the trials that the searches still lack, and returns each search's result."""
    tasks = [Task(search.subject, search) for search in searches]
    if any(task.status().pending for task in tasks) and (refusals := runner(tasks)):
        raise ShimError("\n".join(refusals))
    findings = []
    for search, task in zip(searches, tasks, strict=True):
        findings.append(search.follow(task.results.result_of))
        if not all(finding.finalists for finding in findings[-1].by_budget):
            _, folder, outcome = task.status().ended[0]
            raise ShimError(
                f"No trial of {search.title} came to a result. The first one's ending is "
                f"{outcome.ending!r}; see {folder}. {outcome.message} Mend the cause, and run the "
                "same command again."
            )
    return findings


def plan(
    label: str,
    entrant: Entrant,
    workloads: Mapping[str, LoadedWorkload],
    request: Request,
    shared: Options,
    subjects: Subjects,
) -> Campaign:
    """Returns the checked sweep of one submission, without running or writing anything."""
    check_label(label)
    submission, start = subjects.submission(entrant.source), dict[str, object]()
    options = shared.but(
        submission_path=entrant.source,
        hparams=overridden(shared.hparams, entrant.hparams, submission.field_names),
        tuning_ruleset="external",
        stop_at_target=False,
        timed=False,
    )
    only = next(iter(workloads.values())) if len(workloads) == 1 else None
    if preset := entrant.preset_for(only and only.name, only and only.workload):
        # The search starts from that configuration, and keeps its other hyperparameters.
        tuned = preset.setting_on(submission, only and only.name)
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
            subject=subjects.of(entrant.source, loaded),
            options=options.but(workload=loaded.source, step_hint=steps, batch_size=size),
            space=space,
            objective=Objective(workload.target_metric_name, higher, by_loss=request.by_loss),
            method=request.method,
            trial_budget=request.num_tuning_trials,
            stop_early=request.stop_early and request.method != "coordinate",
            start=spaces.defaults_in(
                space, submission, start, workload, total_steps=[*smaller, steps][0]
            ),
            smaller_steps=smaller,
        )
        seeds = range(options.rng_seed or 0, (options.rng_seed or 0) + request.num_seeds)
        searches[name] = [
            dataclasses.replace(first, options=first.options.but(rng_seed=seed)) for seed in seeds
        ]
    return Campaign(label, submission, workloads, searches)


@contextlib.contextmanager
def placed(campaigns: Sequence[Campaign], root: Path, runner: Runner) -> Iterator[list[Campaign]]:
    """Reserves a folder for each sweep, and yields the sweeps with their folders filled in."""
    candidates = []
    for campaign in campaigns:
        folder = root / campaign.label
        if any(folder.glob("[!.]*")) and not (folder / _MARK).exists():
            raise ShimError(f"{folder} holds something else. Choose another --experiment_name.")
        candidates += [
            Candidate(campaign.label, campaign.workloads[x.name], x.subject, x.options)
            for x in campaign.first_searches
        ]
    earlier_names = adopt(root, candidates, runner)
    wanted = {
        id(search): Wanted(
            label=campaign.label,
            workload=name,
            identity=search.trial_at(search.start).identity,
            earlier_names=earlier_names.get(name, ()),
        )
        for campaign in campaigns
        for name, searches in campaign.searches.items()
        for search in searches
    }
    with reserved(root, list(wanted.values())) as places, contextlib.ExitStack() as stack:
        found = []
        for campaign in campaigns:
            searches = {
                name: [_in_place(search, places[wanted[id(search)]], root) for search in own]
                for name, own in campaign.searches.items()
            }
            folder = next(iter(searches.values()))[0].folder.parents[1]
            stack.enter_context(claim(folder, resume=True, overwrite=False))
            write_json(folder / _MARK, {"submission": campaign.submission.name})
            found.append(dataclasses.replace(campaign, searches=searches, folder=folder))
        yield found


def _in_place(search: Search, place: Place, root: Path) -> Search:
    return dataclasses.replace(
        search,
        title=f"{place.label} on {place.workload}, seed {search.options.rng_seed}",
        folder=place.folder(root),
        options=search.options.but(experiment_name=f"{place.label}/study_{place.study}"),
    )
