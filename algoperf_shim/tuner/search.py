"""A search on one workload, at one budget and with one seed."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ..results.divergence import DIVERGED, validation_loss
from ..results.tables import STEP, read_columns
from ..runner.launch.subjects import Subject
from ..runner.launch.tasks import Effort, Ended, Planned, ResultOf, effort_of
from ..runner.plan.job import rescaled
from ..runner.plan.loading import load_submission
from ..runner.plan.options import Options
from ..runner.plan.search_space import Point, SearchSpace
from ..runner.store.identity import identity_of
from ..runner.trial.progress import CRASHED, STOPPED_EARLY, Outcome
from . import coordinates
from .procedure import BROAD, MOST, NEAR, STAGES, Curve, Result, best_of, explore, is_hopeless
from .ranges import BATCH_SIZE, identity

Method = Literal["quasi_random", "coordinate"]

_FINALISTS = 5
# Their best values depend on the length of a run (arXiv 2509.02046, section 3.3).
_MAY_MOVE_WITH_THE_BUDGET = (coordinates.LEARNING_RATE, "weight_decay", "warmup_factor")
_TRIALS_PER_KEY = 4  # About as many trials as coordinate descent takes for one hyperparameter.


def hparams_of(point: Point) -> Point:
    """Returns a configuration's hyperparameters, which leaves out its batch size."""
    return {key: value for key, value in point.items() if key != BATCH_SIZE}


@dataclasses.dataclass(frozen=True)
class Objective:
    """An objective names the column of a trial's evaluations by which a search ranks it."""

    metric: str
    higher_is_better: bool
    by_loss: bool = False  # If the workload reports a validation loss, that is taken instead.

    def curve(self, folder: Path) -> dict[float, float]:
        """Returns a trial's value by step, where lower is better and a failure is infinite."""
        own = f"validation/{self.metric}"
        wanted = (*("validation/loss", "validation/ctc_loss") * self.by_loss, own)
        log = read_columns(folder / "eval_measurements.csv", (STEP, *wanted), lambda problem: None)
        column = next((column for column in wanted if column in log), own)
        values = (self.signed(x) if column == own else _or_infinite(x) for x in log.get(column, ()))
        return dict(zip(log.get(STEP, ()), values, strict=False))

    def signed(self, metric: float | None) -> float:
        """Returns the metric signed so that lower is better, or infinity if it is undefined."""
        return _or_infinite(-metric if metric and self.higher_is_better else metric)


def _or_infinite(value: float | None) -> float:
    return value if value is not None and math.isfinite(value) else math.inf


@dataclasses.dataclass(frozen=True)
class Finding:
    """The result of a search holds its trials and their winner.

    Attributes:
        searched: Its own trials.
        winner: The best of those, on the search's seed.
        transferred: The trials of other workloads' winners, which can't win this search.
        repeats: For each further seed, the trials of the finalists.
        smaller: What was found at the next smaller budget.
    """

    search: "Search"
    searched: list[Result]
    winner: Result
    transferred: list[Result]
    repeats: Sequence[Sequence[Result]] = ()
    smaller: "Finding | None" = None

    @property
    def finalists(self) -> list[Result]:
        """Returns the best few trials that ran to their end, best first."""
        finished = (result for result in self.searched if not result.undone)
        return sorted(finished, key=lambda result: result.loss)[:_FINALISTS]

    @property
    def best(self) -> Result:
        """Returns the best trial. With several seeds, it is chosen by the mean loss over them."""
        if not self.repeats:
            return self.winner
        rows = zip(self.finalists, *self.repeats, strict=True)
        return best_of([x[0]._replace(loss=statistics.fmean(r.loss for r in x)) for x in rows])

    @property
    def trials(self) -> int:
        """Returns the number of trials spent on this search, over all seeds."""
        return len(self.searched) + sum(map(len, self.repeats))

    @property
    def by_budget(self) -> list["Finding"]:
        """Returns the results at every budget up to this one, smallest first."""
        return [*(self.smaller.by_budget if self.smaller else ()), self]


@dataclasses.dataclass(frozen=True)
class Search:
    """A search picks the trials for one workload and seed, and is the `Procedure` of a task.

    Attributes:
        name: The workload's name.
        options: The trials' options. They hold the submission's own batch size, and the steps of a
            trial at that size as `step_hint`.
        start: Where coordinate descent starts, unless it goes on from a smaller budget.
        smaller_steps: Smaller budgets that are searched first, in ascending order.
        transferred: Other workloads' winners. They run to their end, after the search.
    """

    name: str
    subject: Subject
    options: Options
    space: SearchSpace
    objective: Objective
    method: Method
    trial_budget: int | None
    stop_early: bool
    start: Point
    smaller_steps: Sequence[int] = ()
    transferred: Sequence[Point] = ()
    title: str = ""
    folder: Path = Path()  # `sweep.reserve_folders` fills it in.
    _planned: dict[str, Planned] = dataclasses.field(default_factory=dict, init=False)
    _curves: dict[Path, Curve] = dataclasses.field(default_factory=dict, init=False)

    @property
    def steps(self) -> int:
        """Returns the steps of one trial at the submission's own batch size."""
        assert self.options.step_hint
        return self.options.step_hint

    @functools.cached_property
    def _smaller(self) -> "Search | None":
        if not self.smaller_steps:
            return None
        *rest, steps = self.smaller_steps
        options = self.options.but(step_hint=steps)
        return dataclasses.replace(self, options=options, smaller_steps=rest, transferred=())

    def follow(self, result_of: ResultOf) -> Finding:
        """Runs the search, asking `result_of` for each trial, and returns its result."""
        smaller = self._smaller.follow(result_of) if self._smaller else None
        curves: list[Curve] = []

        def attempt(point: Point, may_stop: bool = self.stop_early) -> Result:
            ended = result_of(self._with_pruning(point, rivals=curves if may_stop else []))
            curves.append(self._curve(ended, point))
            return self._result(point, ended.outcome, curves[-1])

        if self.method == "coordinate" and self.space.listed is None:
            searched, winner = coordinates.descend(
                self.space,
                start=smaller.winner.point if smaller else self.start,
                keys=self._keys_after(smaller),
                budget=self.trial_budget or MOST,
                attempt=attempt,
            )
        else:
            searched = explore(self.space, self.trial_budget, attempt)
            winner = best_of(searched)
        settled = {identity(result.point) for result in searched if result.undone in (0, 1)}
        others = [attempt(p, False) for p in self.transferred if identity(p) not in settled]
        return Finding(self, searched, winner, transferred=others, smaller=smaller)

    def _keys_after(self, smaller: Finding | None) -> list[str]:
        """Returns the hyperparameters to search, given the result at the next smaller budget.

        The first budget searches all. The second searches those that tend to depend on the budget.
        Later ones search the learning rate and whatever moved between the last two.
        """
        keys = self.space.varied
        if smaller is None or coordinates.LEARNING_RATE not in keys:
            return keys
        if smaller.smaller is None:
            return [key for key in keys if key in _MAY_MOVE_WITH_THE_BUDGET]
        before, after = smaller.smaller.winner.point, smaller.winner.point
        return [k for k in keys if k == coordinates.LEARNING_RATE or before[k] != after[k]]

    def expected(self, ended: Sequence[Ended]) -> Effort:
        """Estimates the trials and steps of the whole search, given the trials that have ended."""
        earlier = [x for x in ended if x.trial.options.step_hint in self.smaller_steps]
        done = len(ended) - len(earlier)
        smaller = (
            self._smaller.expected(earlier)
            if self._smaller and not done
            else effort_of(x.trial for x in earlier)
        )
        if self.space.listed is not None:
            usual = len(self.space.listed[: self.trial_budget])
        elif self.method == "coordinate":
            keys = 2 if self.smaller_steps else len(self.space.varied)
            usual = min(_TRIALS_PER_KEY * keys, self.trial_budget or MOST)
        else:
            usual = self.trial_budget or max(BROAD + NEAR, NEAR * math.ceil(done / NEAR))
        trials = max(usual, done)
        return Effort(smaller.trials + trials, smaller.steps + trials * self.steps)

    def value_of(self, result: Result) -> float:
        """Returns the validation result with its own sign."""
        is_negated = self.objective.higher_is_better and not self.objective.by_loss
        return -result.loss if is_negated else result.loss

    def trial_at(self, point: Point) -> Planned:
        """Returns the planned trial for a configuration."""
        if (name := identity(point)) not in self._planned:
            options = self.options.but(
                batch_size=point.get(BATCH_SIZE),
                step_hint=self._steps_at(point),
                max_global_steps=self._steps_at(point),
                eval_period_steps=self._period(point),
            )
            submission, hparams = load_submission(self.subject.submission), hparams_of(point)
            own = identity_of(self.subject.version, submission, options, hparams)
            self._planned[name] = Planned(self.title, self.folder, options, hparams, own)
        return self._planned[name]

    def _with_pruning(self, point: Point, rivals: Sequence[Curve]) -> Planned:
        """Returns a trial that stops if it diverges or lags far behind the earlier curves."""

        def reason_to_stop(
            step: int, metric: float | None, loss: float | None = None
        ) -> str | None:
            stage, value = self._stage(point, step), self.objective.signed(metric)
            # A healthy model's metric can be undefined, as a correlation is for constant outputs.
            has_finite_loss = loss is not None and math.isfinite(loss)
            if step > 1 and stage and value == math.inf and not has_finite_loss:
                return "It diverged."
            if is_hopeless(stage, value, rivals):
                return f"After {stage}/{STAGES} of its steps, it was behind most earlier trials."
            return None

        column = f"validation/{self.objective.metric}"
        return dataclasses.replace(
            self.trial_at(point),
            pruner=lambda step, row: reason_to_stop(step, row[column], validation_loss(row)),
            would_prune=lambda outcome: bool(reason_to_stop(outcome.steps, outcome.validation)),
        )

    def _result(self, point: Point, outcome: Outcome, curve: Curve) -> Result:
        stage = self._stage(point, outcome.steps)
        if (loss := curve.get(stage, math.inf)) == math.inf or outcome.ending in (
            DIVERGED,
            CRASHED,
        ):
            return Result(point, 1, math.inf)
        return Result(point, 1 - stage / STAGES if outcome.ending == STOPPED_EARLY else 0, loss)

    def _steps_at(self, point: Point) -> int:
        assert self.options.batch_size
        size = self.options.batch_size
        return rescaled(self.steps, size, point.get(BATCH_SIZE, size))

    def _period(self, point: Point) -> int:
        """Returns the steps between evaluations. Coordinate descent needs only the last one."""
        return math.ceil(self._steps_at(point) / (1 if self.method == "coordinate" else STAGES))

    def _stage(self, point: Point, step: float) -> int:
        return STAGES if step == self._steps_at(point) else int(step // self._period(point))

    def _curve(self, ended: Ended, point: Point) -> Curve:
        if ended.folder not in self._curves:
            by_step = self.objective.curve(ended.folder)
            self._curves[ended.folder] = {self._stage(point, s): x for s, x in by_step.items()}
        return self._curves[ended.folder]
