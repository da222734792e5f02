"""Tunes one submission on several workloads: the plan, its phases, and the files it leaves."""

import dataclasses
import os
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from .. import spec
from ..errors import ShimError
from ..files import write_json
from ..runner.launch.study import load_workloads, refuse_other_versions
from ..runner.plan.entrants import check_label, label_of
from ..runner.plan.job import check_batch_size
from ..runner.plan.loading import PLUGIN, LoadedSubmission, load_submission
from ..runner.plan.options import Options
from ..runner.plan.presets import CLOCK_KEY, Preset, Setting, is_preset, preset_of
from ..runner.plan.search_space import Choice, Point, SearchSpace, check_keys, overridden
from ..runner.plan.tuning import suited
from ..runner.store import identity as store
from ..runner.store.folders import claim
from ..runner.store.records import higher_is_better
from ..runner.store.versions import version_of
from . import ranges, verdict
from .course import Course, hparams_of
from .procedure import BROAD, HORIZON, MOST, NEAR, Result, best_of
from .ranges import BATCH_SIZE, Axis

TUNED, SHARED, FIVE_POINTS = "tuned.json", "shared.json", "five_points.json"

_MARK = "search.json"
_FINALISTS = 5
_ANOTHER_NAME = "Choose another --experiment_name, or remove that folder to start again."
RunTasks = Callable[[Sequence[Course]], list[str]]


@dataclasses.dataclass(frozen=True)
class Request:
    """What to search, and how."""

    workloads: Sequence[str]
    batch_sizes: Sequence[int] = ()
    grid: bool = False
    num_tuning_trials: int | None = None
    stop_early: bool = True
    horizon: float = HORIZON
    num_seeds: int = 1

    def steps_on(self, workload: spec.Workload) -> int:
        return max(int(self.horizon * workload.step_hint), 1)


@dataclasses.dataclass(frozen=True)
class Finding:
    """On one workload. The guests don't count to its own best, which keeps to the budget."""

    course: Course
    searched: list[Result]
    guests: list[Result]
    repeats: Sequence[Sequence[Result]] = ()  # For each further seed, those of the finalists.

    @property
    def finalists(self) -> list[Result]:
        finished = (result for result in self.searched if not result.undone)
        return sorted(finished, key=lambda result: result.loss)[:_FINALISTS]

    @property
    def best(self) -> Result:
        """With several seeds, its loss is their mean."""
        rows = zip(self.finalists, *self.repeats, strict=True)
        means = [row[0]._replace(loss=statistics.fmean(r.loss for r in row)) for row in rows]
        return best_of(means or self.searched)

    @property
    def setting(self) -> Setting:
        trials = len(self.searched) + sum(map(len, self.repeats))
        return _setting(self.best.point, trials, self.course.options.step_hint or 0)


@dataclasses.dataclass(frozen=True)
class Campaign:
    submission: LoadedSubmission
    folder: Path
    courses: list[Course]
    studies: dict[int, int]  # The further seeds, each with the number of its folder.

    @property
    def space(self) -> SearchSpace:
        return self.courses[0].space

    def run(self, run_tasks: RunTasks) -> list[Finding]:
        """Searches each workload, tries its best point on the others, and its best few again."""
        with claim(self.folder, resume=True, overwrite=False):
            write_json(self.folder / _MARK, {"submission": self.submission.name})
            for name in (TUNED, SHARED, FIVE_POINTS):  # They would be those of another search.
                if (self.folder / name).exists():
                    (self.folder / name).replace(self.folder / f".earlier_{name}")
            for trial in store.stored_in(self.folder, "study_*/*_jax/"):
                if trial.outcome and not trial.is_result:
                    store.set_aside(trial)
            searches = [finding.searched for finding in _finished(self.courses, run_tasks)]
            guests = verdict.candidates(self.space, searches)
            found = _finished(
                [dataclasses.replace(c, guests=guests) for c in self.courses], run_tasks
            )
            again = [[self._repeat(finding, seed) for seed in self.studies] for finding in found]
            _finished([course for own in again for course in own], run_tasks)
            repeats = ([course.results()[0] for course in own] for own in again)
            return [dataclasses.replace(f, repeats=r) for f, r in zip(found, repeats, strict=True)]

    def _repeat(self, finding: Finding, seed: int) -> Course:
        first, study = finding.course, f"study_{self.studies[seed]}"
        return dataclasses.replace(
            first,
            title=f"{first.title}, seed {seed}",
            folder=self.folder / study / first.folder.name,
            options=first.options.but(rng_seed=seed, experiment_name=f"{self.folder.name}/{study}"),
            space=SearchSpace([result.point for result in finding.finalists]),
            trial_budget=None,
            stop_early=False,
            guests=(),
        )

    def conclude(self, findings: Sequence[Finding]) -> Point:
        """Writes the files for `study` and `export`. Returns the best single point."""
        table = [finding.searched + finding.guests for finding in findings]
        shared = verdict.best_for_all(table) if len(findings) > 1 else findings[0].best.point
        clock = {CLOCK_KEY: True} if self.submission.definition else {}
        points = [hparams_of(point) for point in verdict.covering(table, shared)]
        write_json(self.folder / FIVE_POINTS, [clock | point for point in points])
        path, own = self.submission.path, {f.course.title: f.setting for f in findings}
        steps = max(setting.tuning_steps or 0 for setting in own.values())
        preset = Preset(
            name=f"{self.folder.name}_shared",
            submission_path=path.stem
            if path.parent == PLUGIN
            else os.path.relpath(path, self.folder.resolve()),
            tuning_seed=self.courses[0].options.rng_seed,
            tuning_search_space=FIVE_POINTS,
            **msgspec.structs.asdict(_setting(shared, sum(map(len, table)), steps)),
        )
        write_json(self.folder / SHARED, msgspec.to_builtins(preset))
        preset.name, preset.workloads = f"{self.folder.name}_tuned", own
        write_json(self.folder / TUNED, msgspec.to_builtins(preset))
        return shared


def _setting(point: Point, trials: int, steps: int) -> Setting:
    size = point.get(BATCH_SIZE)
    return Setting(
        hparams=hparams_of(point), batch_size=size, tuning_trials=trials, tuning_steps=steps
    )


def _finished(courses: Sequence[Course], run_tasks: RunTasks) -> list[Finding]:
    if any(course.next_trial() for course in courses) and (refusals := run_tasks(courses)):
        raise ShimError("\n".join(refusals))
    findings = [Finding(course, *course.results()) for course in courses]
    for course in (finding.course for finding in findings if not finding.finalists):
        number, first = next(iter(course.outcomes().items()))
        raise ShimError(
            f"No trial on {course.title} came to a result. The first one's ending is "
            f"{first.ending!r}; see {course.folder}/trial_{number}. {first.message} Mend the "
            "cause, and run the same command again."
        )
    return findings


def plan(request: Request, options: Options) -> Campaign:
    """Checks all that it can, and writes nothing."""
    if not (loaded := load_workloads(request.workloads, options.data_dir)):
        raise ShimError("There is nothing to tune on. Name at least one workload.")
    check_label(name := options.experiment_name or label_of(options.submission_path))
    start: Point = {}
    if is_preset(options.submission_path):  # The search starts from it, and keeps its other keys.
        only, workload = (
            next(iter(loaded)) if len(loaded) == 1 else None,
            next(iter(loaded.values())).workload,
        )
        preset = preset_of(options.submission_path, only, workload if only else None)
        tuned = preset.under(Options(), only)
        options, start = options.but(submission_path=tuned.submission_path), tuned.hparams
        sizes = request.batch_sizes or [size for size in [tuned.batch_size] if size]
        request = dataclasses.replace(request, batch_sizes=sizes)
    submission = load_submission(options.submission_path)
    space = _checked_space(
        request, options, start, submission, [x.workload for x in loaded.values()]
    )
    folder, courses = Path(options.experiment_dir).expanduser() / name, []
    if any(folder.glob("[!.]*")) and not (folder / _MARK).exists():
        raise ShimError(f"{folder} holds something else. Choose another --experiment_name.")
    stored = store.stored_in(folder, "study_*/*_jax/")
    seeds = [(options.rng_seed or 0) + n for n in range(request.num_seeds)]
    numbers = store.study_numbers(stored, seeds)
    for title, (reference, workload, digest) in sorted(loaded.items()):
        if (higher := higher_is_better(workload)) is None:
            raise ShimError(
                f"{title} does not show whether its metric should be high or low. Let its "
                "has_reached_validation_target read validation/TARGET_METRIC_NAME alone."
            )
        check_batch_size(max(request.batch_sizes, default=1), workload)
        study = f"study_{numbers[seeds[0]]}"
        own = options.but(
            workload=reference, experiment_name=f"{name}/{study}", tuning_ruleset="external"
        )
        course = Course(
            title=title,
            folder=folder / study / f"{title}_jax",
            budget=workload.max_allowed_runtime_sec,
            options=own.but(
                step_hint=request.steps_on(workload),
                batch_size=submission.batch_size(title, workload),
            ),
            version=version_of(submission, digest),
            space=space,
            trial_budget=request.num_tuning_trials,
            stop_early=request.stop_early,
            metric=workload.target_metric_name,
            higher_is_better=higher,
        )
        refuse_other_versions(course.folder, course.version, stored, _ANOTHER_NAME)
        courses.append(course)
    return Campaign(submission, folder, courses, {seed: numbers[seed] for seed in seeds[1:]})


def _checked_space(
    request: Request,
    options: Options,
    start: Point,
    submission: LoadedSubmission,
    workloads: Sequence[spec.Workload],
) -> SearchSpace:
    check_keys(options.hparams, "--hparam")
    path, own = (
        options.tuning_search_space and Path(options.tuning_search_space),
        submission.field_names,
    )
    if request.grid or submission.definition is None:
        path = path or submission.search_space
    if request.grid and request.num_tuning_trials:
        raise ShimError("--grid tries every combination. Remove it, or --num_tuning_trials.")
    content: list[Point] | dict[str, Axis]
    if path:
        keys = {"dropout_rate": 0, "label_smoothing": 0}
        taken = [suited(keys, options, submission, workload) or {} for workload in workloads]
        left_out = [key for key in keys if any(key not in point for point in taken)]
        content = ranges.from_file(path.expanduser(), left_out)
    elif submission.definition is not None:
        horizon = statistics.median_low(map(request.steps_on, workloads))
        content = ranges.around_defaults(submission, horizon, start)
    else:
        raise ShimError(
            f"{submission.name} is not built on `Submission`, so its defaults are not known. Pass "
            "--tuning_search_space=FILE."
        )
    if isinstance(content, list):
        content = [overridden(start, point, own) for point in content]
    else:
        content = overridden({key: Choice([value]) for key, value in start.items()}, content, own)
    budget = request.num_tuning_trials or BROAD + NEAR
    space = ranges.space_of(
        content, options.hparams, request.batch_sizes, request.grid, budget, own
    )
    sample = ([(n + 0.5) / MOST] * len(space.varied) for n in range(MOST))
    source = " with ".join(
        [str(path or "The default ranges")] + ["--hparam"] * bool(options.hparams)
    )
    for point in space.listed or map(space.at, sample):
        submission.check(hparams_of(point), source)
        for workload in workloads:
            suited(point, options, submission, workload)
    return space
