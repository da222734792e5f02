"""A search on one workload, as a task. It finds each finished trial by what that ran."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from ..results.divergence import DIVERGED
from ..results.tables import STEP, read_columns
from ..runner.launch.experiment import crash_recorded, record_crash, run_trial
from ..runner.launch.study import planned_job
from ..runner.plan.job import Job, Referee, rescaled, set_fact
from ..runner.plan.loading import check_divisible, load_submission
from ..runner.plan.options import Options
from ..runner.plan.search_space import Point, SearchSpace
from ..runner.store import identity as store
from ..runner.store.folders import claim
from ..runner.store.identity import Identity, Planned, Stored
from ..runner.store.versions import Version
from ..runner.trial.loop import OnStep
from ..runner.trial.progress import STOPPED_EARLY, Outcome
from .procedure import BROAD, NEAR, STAGES, Curve, Result, explore, is_hopeless
from .ranges import BATCH_SIZE, identity

_NO_TIME_LIMIT = 1e9  # Seconds. A busy machine must not change a result.

# Runs a trial that the store lacks. It gets the number, the point, and the curves to judge by.
_Start = Callable[[int, Point, Sequence[Curve]], None]


class _Unfinished(Exception):
    pass


def _refuse_to_start(number: int, point: Point, rivals: Sequence[Curve]) -> None:
    raise _Unfinished(number, point)


def hparams_of(point: Point) -> Point:
    return {key: value for key, value in point.items() if key != BATCH_SIZE}


@dataclasses.dataclass(frozen=True)
class Course:
    """The trials of one workload and one seed.

    Attributes:
        options: With the submission's own batch size, and a trial's steps at that as the hint.
        guests: Points from other workloads. They run to their end, after the search.
    """

    title: str
    folder: Path
    budget: float
    options: Options
    version: Version
    space: SearchSpace
    trial_budget: int | None
    stop_early: bool
    metric: str
    higher_is_better: bool
    guests: Sequence[Point] = ()
    _ended: dict[int, Stored] = dataclasses.field(default_factory=dict, init=False)
    _by_identity: dict[Identity | None, list[Stored]] = dataclasses.field(
        default_factory=dict, init=False
    )
    _planned: dict[str, Planned] = dataclasses.field(default_factory=dict, init=False)
    _curves: dict[int, Curve] = dataclasses.field(default_factory=dict, init=False)

    @property
    def expected_trials(self) -> int:
        done: list[Result] = []
        try:
            self.results(_refuse_to_start, done)
        except _Unfinished:
            listed = self.space.listed and len(self.space.listed[: self.trial_budget])
            rounds = max(BROAD + NEAR, NEAR * math.ceil((len(done) + 1) / NEAR))
            return len(self._ended) + max((listed or self.trial_budget or rounds) - len(done), 1)
        return len(self._ended)

    def outcomes(self) -> dict[int, Outcome]:
        for path in self.folder.glob("trial_*/outcome.json"):
            trial = Stored(path.parent, None, None)
            if path.parent.name[6:].isdecimal() and trial.number not in self._ended:
                trial = Stored(
                    path.parent, store.read_identity(path.parent), store.read_outcome(path.parent)
                )
                self._ended[trial.number] = trial
                self._by_identity.setdefault(trial.identity, []).append(trial)
        return {n: trial.outcome for n, trial in sorted(self._ended.items()) if trial.outcome}

    def _pending(self) -> tuple[int, Point] | None:
        try:
            self.results()
        except _Unfinished as unfinished:
            return unfinished.args
        return None

    def next_trial(self) -> int | None:
        return pending[0] if (pending := self._pending()) else None

    def record_death(self, reason: str) -> None:
        if pending := self._pending():
            folder = self.folder / f"trial_{pending[0]}"
            record_crash(folder, self._trial(pending[1]).identity, reason)

    def results(
        self, start: _Start = _refuse_to_start, done: list[Result] | None = None
    ) -> tuple[list[Result], list[Result]]:
        """Of the search, and of the guests that it had not finished itself."""
        self.outcomes()
        done, curves = [] if done is None else done, list[Curve]()

        def attempt(point: Point, may_stop: bool = self.stop_early) -> Result:
            rivals = curves if may_stop else []
            if (trial := self._finished(point, rivals)) is None:
                start(number := self._number_for(point), point, rivals)
                trial = self._ended[number] if number in self.outcomes() else None
            assert trial is not None and trial.outcome is not None
            curves.extend([self._curve(trial, point)] if self.stop_early else [])
            done.append(self._result(point, trial.outcome))
            return done[-1]

        searched = explore(self.space, self.trial_budget, attempt)
        settled = {identity(result.point) for result in searched if result.undone in (0, 1)}
        return searched, [attempt(p, False) for p in self.guests if identity(p) not in settled]

    def _options(self, point: Point) -> Options:
        steps = self._steps(point)
        limits = {"max_global_steps": steps, "eval_period_steps": self._period(point)}
        return self.options.but(**limits, batch_size=point.get(BATCH_SIZE), step_hint=steps)

    @functools.cached_property
    def _horizon(self) -> tuple[int, int]:
        assert self.options.step_hint and self.options.batch_size
        return self.options.step_hint, self.options.batch_size

    def _trial(self, point: Point) -> Planned:
        if (name := identity(point)) not in self._planned:
            submission = load_submission(self.options.submission_path)
            options = self._options(point)
            self._planned[name] = store.planned(
                self.version, submission, options, hparams_of(point)
            )
        return self._planned[name]

    def _finished(self, point: Point, rivals: Sequence[Curve]) -> Stored | None:
        """A trial that was stopped early serves only if these rivals would have stopped it too."""
        same = (t for own in self._trial(point).identities for t in self._by_identity.get(own, ()))
        for trial in sorted(same, key=lambda trial: trial.number):
            assert trial.outcome is not None
            stage, loss = (
                self._stage(point, trial.outcome.steps),
                self._loss(trial.outcome.validation),
            )
            if (
                trial.outcome.ending != STOPPED_EARLY
                or loss == math.inf
                or is_hopeless(stage, loss, rivals)
            ):
                return trial
        return None

    def _number_for(self, point: Point) -> int:
        """That of the same trial if it was interrupted, and else the first that is free."""
        for number in itertools.filterfalse(self._ended.__contains__, itertools.count(1)):
            if store.read_identity(self.folder / f"trial_{number}") in (
                None,
                *self._trial(point).identities,
            ):
                break
        return number

    def _result(self, point: Point, outcome: Outcome) -> Result:
        if (loss := self._loss(outcome.validation)) == math.inf or outcome.ending == DIVERGED:
            return Result(point, 1, math.inf)
        stage = self._stage(point, outcome.steps) if outcome.ending == STOPPED_EARLY else STAGES
        return Result(point, 1 - stage / STAGES, loss)

    def _loss(self, value: float | None) -> float:
        if value is None or not math.isfinite(value):
            return math.inf
        return -value if self.higher_is_better else value

    def value_of(self, result: Result) -> float:
        """The validation metric."""
        return -result.loss if self.higher_is_better else result.loss

    def _steps(self, point: Point) -> int:
        return rescaled(*self._horizon, point.get(BATCH_SIZE, self._horizon[1]))

    def _period(self, point: Point) -> int:
        return math.ceil(self._steps(point) / STAGES)

    def _stage(self, point: Point, step: float) -> int:
        return STAGES if step == self._steps(point) else int(step // self._period(point))

    def _curve(self, trial: Stored, point: Point) -> Curve:
        if trial.number not in self._curves:
            path, column = trial.folder / "eval_measurements.csv", f"validation/{self.metric}"
            log = read_columns(path, (STEP, column), lambda problem: None)
            rows = zip(log.get(STEP, ()), log.get(column, ()), strict=False)
            self._curves[trial.number] = {self._stage(point, s): self._loss(x) for s, x in rows}
        return self._curves[trial.number]

    def run(self, on_step: OnStep) -> None:
        """Its trials share a compile, since a search goes by steps."""
        job = planned_job(self.options, self.version)
        set_fact(job.workload, "max_allowed_runtime_sec", _NO_TIME_LIMIT)

        def start(number: int, point: Point, rivals: Sequence[Curve]) -> None:
            folder, judged = self.folder / f"trial_{number}", self._referee(point, rivals)
            with crash_recorded(folder, self._trial(point).identity):
                self._run_trial(dataclasses.replace(job, referee=judged), folder, point, on_step)

        with claim(self.folder, resume=True, overwrite=False):
            self.results(start)

    def _referee(self, point: Point, rivals: Sequence[Curve]) -> Referee:
        def referee(step: int, result: dict[str, float]) -> str | None:
            stage, loss = self._stage(point, step), self._loss(result[f"validation/{self.metric}"])
            if stage and loss == math.inf:
                return "It diverged."
            if is_hopeless(stage, loss, rivals):
                return f"After {stage}/{STAGES} of its steps, it was behind most earlier trials."
            return None

        return referee

    def _run_trial(self, job: Job, folder: Path, point: Point, on_step: OnStep) -> None:
        size, steps = point.get(BATCH_SIZE, self._horizon[1]), self._steps(point)
        check_divisible(size, "batch size", "Choose others with --batch_sizes.")
        job = dataclasses.replace(
            job, batch_size=size, max_global_steps=steps, eval_period_steps=self._period(point)
        )
        set_fact(job.workload, "step_hint", steps)
        run_trial(job, self._trial(point), folder, self._options(point), on_step)
