"""Tunes one submission on several workloads: the plan, its two phases, and the files it leaves."""

import ast
import dataclasses
import hashlib
import json
import os
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import spec
from ..errors import ShimError
from ..files import JsonObject, read_json, write_json
from ..runner.config import run_config
from ..runner.entrants import check_label
from ..runner.folders import claim, discard
from ..runner.loading import PLUGIN, LoadedSubmission, load_submission
from ..runner.presets import CLOCK_KEY
from ..runner.records import higher_is_better
from ..runner.search_space import Point, check_keys
from ..runner.study import load_workloads
from ..runner.tuning import suited
from . import ranges, verdict
from .course import Course, hparams_of
from .procedure import BROAD, HORIZON, MOST, NEAR, Result, best_of
from .ranges import BATCH_SIZE, Axis, Space

TUNED, SHARED, FIVE_POINTS = "tuned.json", "shared.json", "five_points.json"

_PLAN = "search.json"


@dataclasses.dataclass(frozen=True)
class Request:
    """What to search, and how. `axes` takes the place of a search space's file."""

    workloads: Sequence[str]
    batch_sizes: Sequence[int] = ()
    grid: bool = False
    num_tuning_trials: int | None = None
    stop_early: bool = True
    horizon: float = HORIZON

    def steps_on(self, workload: spec.Workload) -> int:
        return max(int(self.horizon * workload.step_hint), 1)


@dataclasses.dataclass(frozen=True)
class Finding:
    """On one workload. The guests don't count to its own best, which keeps to the budget."""

    course: Course
    searched: list[Result]
    guests: list[Result]

    @property
    def best(self) -> Result:
        return best_of(self.searched)


@dataclasses.dataclass(frozen=True)
class Campaign:
    submission: LoadedSubmission
    folder: Path
    courses: list[Course]

    @property
    def space(self) -> Space:
        return self.courses[0].space

    def run(self, run_tasks: Callable[[Sequence[Course]], list[str]]) -> list[Finding]:
        """Searches each workload, and then tries the workloads' best points on the others."""
        with claim(self.folder, resume=True, overwrite=False):
            self._keep_to_the_plan()
            searches = [finding.searched for finding in _finished(self.courses, run_tasks)]
            guests = verdict.candidates(self.space, searches)
            return _finished(
                [dataclasses.replace(c, guests=guests) for c in self.courses], run_tasks
            )

    def _keep_to_the_plan(self) -> None:
        """Trials are known by their numbers, which another plan would give to other points."""
        first, path = self.courses[0], self.folder / _PLAN
        code = ast.unparse(ast.parse(self.submission.path.read_bytes()))
        plan = {
            "submission's code": hashlib.sha256(code.encode()).hexdigest(),
            "search space": dataclasses.asdict(self.space),
            "set of workloads": [course.title for course in self.courses],
            "horizon": [[course.horizon, course.batch_size] for course in self.courses],
            "number of trials": first.trial_budget,
            "rule for stopping early": first.stop_early,
            "seed": first.options["rng_seed"],
        }
        plan = json.loads(json.dumps(plan), parse_constant=lambda infinity: None)
        if not path.exists():
            if any(self.folder.glob("[!.]*")):
                raise ShimError(
                    f"{self.folder} holds something else. Choose another --experiment_name."
                )
        elif not any(self.folder.glob("study_0/*/trial_*/eval_measurements.csv")):
            for folder in self.folder.glob("study_0/*_jax"):  # No trial has taken a step.
                discard(folder)
        elif changed := [key for key, value in plan.items() if read_json(path).get(key) != value]:
            raise ShimError(
                f"{self.folder} holds a search that differs from this one in the {changed[0]}. "
                "Choose another --experiment_name, or remove that folder to start again."
            )
        write_json(path, plan)

    def conclude(self, findings: Sequence[Finding]) -> Point:
        """Writes the files for `study` and `export`. Returns the best single point."""
        table = [finding.searched + finding.guests for finding in findings]
        shared = verdict.best_for_all(table)
        clock = {CLOCK_KEY: True} if self.submission.definition else {}
        points = [hparams_of(point) for point in verdict.covering(table, shared)]
        write_json(self.folder / FIVE_POINTS, [clock | point for point in points])
        is_builtin = (path := self.submission.path).parent == PLUGIN
        common = {
            "submission_path": path.stem
            if is_builtin
            else os.path.relpath(path, self.folder.resolve()),
            "tuning_seed": self.courses[0].options["rng_seed"],
            "tuning_search_space": FIVE_POINTS,
            **_setting(shared),
        }
        own = {finding.course.title: _setting(finding.best.point) for finding in findings}
        name = self.folder.name
        write_json(self.folder / SHARED, {"name": f"{name}_shared", **common})
        write_json(self.folder / TUNED, {"name": f"{name}_tuned", **common, "workloads": own})
        return shared


def _setting(point: Point) -> JsonObject:
    size = {"batch_size": point[BATCH_SIZE]} if BATCH_SIZE in point else {}
    return {"hparams": hparams_of(point), **size}


def _finished(
    courses: Sequence[Course], run_tasks: Callable[[Sequence[Course]], list[str]]
) -> list[Finding]:
    if any(course.next_trial() for course in courses) and (refusals := run_tasks(courses)):
        raise ShimError("\n".join(refusals))
    findings = [Finding(course, *course.results()) for course in courses]
    for finding in findings:
        if finding.best.undone:
            course = finding.course
            first = course.outcomes()[1]
            raise ShimError(
                f"No trial on {course.title} came to a result. The first one's ending is "
                f"{first.ending!r}; see {course.trial_folder(1)}. {first.message}".strip()
            )
    return findings


def plan(request: Request, options: JsonObject) -> Campaign:
    """Checks all that it can, and writes nothing. `options` are those of `run_config`."""
    submission = load_submission(options["submission_path"])
    check_label(name := options.get("experiment_name") or submission.name)
    if not (loaded := load_workloads(request.workloads, options.get("data_dir"))):
        raise ShimError("There is nothing to tune on. Name at least one workload.")
    space = _checked_space(request, options, submission, [w for _, w in loaded.values()])
    folder, courses = Path(options["experiment_dir"]).expanduser() / name, []
    for title, (reference, workload) in sorted(loaded.items()):
        if (higher := higher_is_better(workload)) is None:
            raise ShimError(
                f"{title} does not show whether its metric should be high or low. Let its "
                "has_reached_validation_target read validation/TARGET_METRIC_NAME alone."
            )
        own = {"workload": reference, "experiment_name": f"{name}/study_0"}
        course = Course(
            title=title,
            folder=folder / "study_0" / f"{title}_jax",
            budget=workload.max_allowed_runtime_sec,
            options=options | own | {"tuning_ruleset": "external"},
            space=space,
            trial_budget=request.num_tuning_trials,
            stop_early=request.stop_early,
            horizon=request.steps_on(workload),
            batch_size=submission.batch_size(title, workload),
            metric=workload.target_metric_name,
            higher_is_better=higher,
        )
        courses.append(course)
    return Campaign(submission, folder, courses)


def _checked_space(
    request: Request,
    options: JsonObject,
    submission: LoadedSubmission,
    workloads: Sequence[spec.Workload],
) -> Space:
    check_keys(overrides := options.get("hparams", {}), "--hparam")
    path = options.get("tuning_search_space")
    if request.grid or submission.definition is None:
        path = path or submission.search_space
    if request.grid and request.num_tuning_trials:
        raise ShimError("--grid tries every combination. Remove it, or --num_tuning_trials.")
    content: list[Point] | dict[str, Axis]
    if path:
        config = run_config(**options)
        lacking = any(not suited({"dropout_rate": 0}, config, submission, w) for w in workloads)
        content = ranges.from_file(Path(path).expanduser(), left_out=["dropout_rate"] * lacking)
    elif submission.definition is not None:
        horizon = statistics.median_low(map(request.steps_on, workloads))
        content = ranges.around_defaults(submission, horizon)
    else:
        raise ShimError(
            f"{submission.name} is not built on `Submission`, so its defaults are not known. Pass "
            "--tuning_search_space=FILE."
        )
    budget = request.num_tuning_trials or BROAD + NEAR
    space = ranges.space_of(
        content, overrides, request.batch_sizes, request.grid, budget, submission.field_names
    )
    sample = ([(n + 0.5) / MOST] * len(space.varied) for n in range(MOST))
    source = " with ".join([str(path or "The default ranges")] + ["--hparam"] * bool(overrides))
    for point in space.listed or map(space.at, sample):
        submission.check(hparams_of(point), source)
    return space
