"""A search on one workload, as a task. It replays the finished trials, and so resumes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from ..files import JsonObject
from ..results.tables import STEP, read_columns
from ..runner import records
from ..runner.config import run_config
from ..runner.experiment import crash_recorded, run_trial
from ..runner.folders import claim
from ..runner.job import Job, Referee, make_job, rescaled, set_fact
from ..runner.loading import check_divisible, load_submission
from ..runner.loop import OnStep
from ..runner.progress import STOPPED_EARLY, Outcome
from ..runner.search_space import Point
from .procedure import BROAD, NEAR, STAGES, Curve, Result, explore, is_hopeless
from .ranges import BATCH_SIZE, Space, identity

_NO_TIME_LIMIT = 1e9  # Seconds. A busy machine must not change a result.

# Runs a trial that has no outcome yet. It gets the number, the point, and the trials to judge by.
_Start = Callable[[int, Point, Sequence[Result]], None]


class _Unfinished(Exception):
    pass


def _refuse_to_start(number: int, point: Point, rivals: Sequence[Result]) -> None:
    raise _Unfinished(number)


def hparams_of(point: Point) -> Point:
    return {key: value for key, value in point.items() if key != BATCH_SIZE}


@dataclasses.dataclass(frozen=True)
class Course:
    """The trials of one workload, numbered in the order in which the search asks for them.

    Attributes:
        options: Those of `run_config`.
        horizon: A trial's steps at `batch_size`, which is the submission's own.
        guests: Points from other workloads. They run to their end, after the search.
    """

    title: str
    folder: Path
    budget: float
    options: JsonObject
    space: Space
    trial_budget: int | None
    stop_early: bool
    horizon: int
    batch_size: int
    metric: str
    higher_is_better: bool
    guests: Sequence[Point] = ()
    _ended: dict[int, Outcome] = dataclasses.field(default_factory=dict, init=False)

    @property
    def expected_trials(self) -> int:
        if self.guests:
            searched = explore(self.space, self.trial_budget, self._attempts(_refuse_to_start))
            return len(searched) + len(self._new_guests(searched))
        if self.space.listed is not None:
            return len(self.space.listed[: self.trial_budget])
        begun = self.next_trial() or len(self.outcomes())
        return self.trial_budget or max(BROAD + NEAR, NEAR * math.ceil(begun / NEAR))

    def trial_folder(self, number: int) -> Path:
        return self.folder / f"trial_{number}"

    def outcomes(self) -> dict[int, Outcome]:
        while outcome := records.read_outcome(self.trial_folder(len(self._ended) + 1)):
            self._ended[len(self._ended) + 1] = outcome
        return dict(self._ended)

    def next_trial(self) -> int | None:
        try:
            self.results()
        except _Unfinished as unfinished:
            return unfinished.args[0]
        return None

    def results(self, start: _Start = _refuse_to_start) -> tuple[list[Result], list[Result]]:
        """Of the search, and of the guests that it had not finished itself."""
        attempt = self._attempts(start)
        searched = explore(self.space, self.trial_budget, attempt)
        return searched, [attempt(point, False) for point in self._new_guests(searched)]

    def _new_guests(self, searched: Sequence[Result]) -> list[Point]:
        settled = {identity(result.point) for result in searched if result.undone in (0, 1)}
        return [point for point in self.guests if identity(point) not in settled]

    def _attempts(self, start: _Start) -> Callable[..., Result]:
        done: list[Result] = []
        self.outcomes()

        def attempt(point: Point, may_stop: bool = self.stop_early) -> Result:
            if (number := len(done) + 1) not in self._ended:
                start(number, point, done if may_stop else ())
                self.outcomes()
            done.append(self._result(point, self._ended[number]))
            return done[-1]

        return attempt

    def _result(self, point: Point, outcome: Outcome) -> Result:
        if (loss := self._loss(outcome.validation)) == math.inf:
            return Result(point, 1, loss)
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
        return rescaled(self.horizon, self.batch_size, point.get(BATCH_SIZE, self.batch_size))

    def _period(self, point: Point) -> int:
        return math.ceil(self._steps(point) / STAGES)

    def _stage(self, point: Point, step: float) -> int:
        return STAGES if step == self._steps(point) else int(step // self._period(point))

    def job(self) -> Job:
        """All trials that share it share a compile."""
        config = run_config(**self.options, batch_size=self.batch_size)
        job = make_job(config, load_submission(config.submission_path))
        set_fact(job.workload, "max_allowed_runtime_sec", _NO_TIME_LIMIT)
        return job

    def run(self, on_step: OnStep, job: Job | None = None) -> None:
        job, curves = job or self.job(), list[Curve]()

        def start(number: int, point: Point, rivals: Sequence[Result]) -> None:
            for earlier, rival in list(enumerate(rivals, 1))[len(curves) :]:
                curves.append(self._curve(earlier, rival.point))
            referee = self._referee(point, curves[: len(rivals)])
            with crash_recorded(self.trial_folder(number)):
                self._run_trial(dataclasses.replace(job, referee=referee), number, point, on_step)

        with claim(self.folder, resume=True, overwrite=False):
            self.results(start)

    def _curve(self, number: int, point: Point) -> Curve:
        path, column = self.trial_folder(number) / "eval_measurements.csv", self._column
        log = read_columns(path, (STEP, column), lambda problem: None)
        rows = zip(log.get(STEP, ()), log.get(column, ()), strict=False)
        return {self._stage(point, step): self._loss(value) for step, value in rows}

    @property
    def _column(self) -> str:
        return f"validation/{self.metric}"

    def _referee(self, point: Point, rivals: Sequence[Curve]) -> Referee:
        def referee(step: int, result: dict[str, float]) -> str | None:
            stage, loss = self._stage(point, step), self._loss(result[self._column])
            if stage and loss == math.inf:
                return "It diverged."
            if is_hopeless(stage, loss, rivals):
                return f"After {stage}/{STAGES} of its steps, it was behind most earlier trials."
            return None

        return referee

    def _run_trial(self, job: Job, number: int, point: Point, on_step: OnStep) -> None:
        size, steps = point.get(BATCH_SIZE, self.batch_size), self._steps(point)
        check_divisible(size, "batch size", "Choose others with --batch_sizes.")
        limits = {"max_global_steps": steps, "eval_period_steps": self._period(point)}
        config = run_config(**self.options, **limits, batch_size=size, step_hint=steps)
        job = dataclasses.replace(
            job,
            seed=config.rng_seed,
            batch_size=size,
            max_global_steps=steps,
            eval_period_steps=config.eval_period_steps,
        )
        set_fact(job.workload, "step_hint", steps)
        run_trial(job, hparams_of(point), self.trial_folder(number), config, on_step)
