"""A search on one workload, at one budget and with one seed."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ..results.divergence import DIVERGED, LOSSES, validation_loss
from ..results.tables import STEP, read_columns
from ..runner.launch.subjects import Subject
from ..runner.launch.tasks import Effort, Ended, Planned, ResultOf, effort_of
from ..runner.plan.job import rescaled
from ..runner.plan.loading import load_submission
from ..runner.plan.options import Options
from ..runner.plan.search_space import Configuration, SearchSpace
from ..runner.store.identity import identity_of
from ..runner.trial.progress import CRASHED, STOPPED_EARLY, Outcome
from . import coordinates
from .quasi_random import (
    GLOBAL_TRIALS,
    LOCAL_TRIALS,
    MAX_SEARCH_TRIALS,
    STAGES,
    Curve,
    Result,
    best_of,
    explore,
    should_prune,
)
from .ranges import BATCH_SIZE, identity

Method = Literal["quasi_random", "coordinate"]

_FINALISTS = 5
# Their best values depend on the length of a run (arXiv 2509.02046, section 3.3).
_MAY_MOVE_WITH_THE_BUDGET = (coordinates.LEARNING_RATE, "weight_decay", "warmup_factor")
_TRIALS_PER_HPARAM = 4  # About as many trials as coordinate descent takes for one hyperparameter.


def hparams_of(configuration: Configuration) -> Configuration:
    """Returns a configuration's hyperparameters, which leaves out its batch size."""
    return {hparam: value for hparam, value in configuration.items() if hparam != BATCH_SIZE}


@dataclasses.dataclass(frozen=True)
class Objective:
    """An objective names the column of a trial's evaluations by which a search ranks it."""

    metric: str
    higher_is_better: bool
    by_loss: bool = False  # If the workload reports a validation loss, that is taken instead.

    def curve(self, folder: Path) -> dict[float, float]:
        """Returns a trial's value by step, where lower is better and a failure is infinite."""
        own = f"validation/{self.metric}"
        wanted = (*LOSSES, own) if self.by_loss else (own,)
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
class SearchResult:
    """The result of a search holds its trials and their winner.

    Attributes:
        searched: Its own trials.
        winner: The best of those, on the search's seed.
        transferred: The trials of other workloads' winners, which can't win this search.
        further_seeds: For each further seed, the trials of the finalists.
        smaller: What was found at the next smaller budget.
    """

    search: "Search"
    searched: list[Result]
    winner: Result
    transferred: list[Result]
    further_seeds: Sequence[Sequence[Result]] = ()
    smaller: "SearchResult | None" = None

    @property
    def finalists(self) -> list[Result]:
        """Returns the best few trials that ran to their end, best first."""
        finished = (result for result in self.searched if not result.fraction_left)
        return sorted(finished, key=lambda result: result.loss)[:_FINALISTS]

    @property
    def best(self) -> Result:
        """Returns the best trial. With several seeds, it is chosen by the mean loss over them."""
        if not self.further_seeds:
            return self.winner
        rows = zip(self.finalists, *self.further_seeds, strict=True)
        return best_of([x[0]._replace(loss=statistics.fmean(r.loss for r in x)) for x in rows])

    @property
    def trials(self) -> int:
        """Returns the number of trials spent on this search, over all seeds."""
        return len(self.searched) + sum(map(len, self.further_seeds))

    @property
    def by_budget(self) -> list["SearchResult"]:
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
    start: Configuration
    smaller_steps: Sequence[int] = ()
    transferred: Sequence[Configuration] = ()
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

    def follow(self, result_of: ResultOf) -> SearchResult:
        """Runs the search, asking `result_of` for each trial, and returns its result."""
        smaller = self._smaller.follow(result_of) if self._smaller else None
        curves: list[Curve] = []

        def attempt(configuration: Configuration, may_stop: bool = self.stop_early) -> Result:
            ended = result_of(
                self._with_pruning(configuration, earlier_curves=curves if may_stop else [])
            )
            curves.append(self._curve(ended, configuration))
            return self._result(configuration, ended.outcome, curves[-1])

        if self.method == "coordinate" and self.space.listed is None:
            searched, winner = coordinates.descend(
                self.space,
                start=smaller.winner.configuration if smaller else self.start,
                hparam_names=self._hparams_to_search(smaller),
                budget=self.trial_budget or MAX_SEARCH_TRIALS,
                attempt=attempt,
            )
        else:
            searched = explore(self.space, self.trial_budget, attempt)
            winner = best_of(searched)
        settled = {
            identity(result.configuration) for result in searched if result.fraction_left in (0, 1)
        }
        others = [attempt(p, False) for p in self.transferred if identity(p) not in settled]
        return SearchResult(self, searched, winner, transferred=others, smaller=smaller)

    def _hparams_to_search(self, smaller: SearchResult | None) -> list[str]:
        """Returns the hyperparameters to search, given the result at the next smaller budget.

        The first budget searches all. The second searches those that tend to depend on the budget.
        Later ones search the learning rate and whatever moved between the last two.
        """
        hparam_names = self.space.varied
        if smaller is None or coordinates.LEARNING_RATE not in hparam_names:
            return hparam_names
        if smaller.smaller is None:
            return [hparam for hparam in hparam_names if hparam in _MAY_MOVE_WITH_THE_BUDGET]
        before, after = smaller.smaller.winner.configuration, smaller.winner.configuration
        return [k for k in hparam_names if k == coordinates.LEARNING_RATE or before[k] != after[k]]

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
            num_hparams = 2 if self.smaller_steps else len(self.space.varied)
            usual = min(_TRIALS_PER_HPARAM * num_hparams, self.trial_budget or MAX_SEARCH_TRIALS)
        else:
            usual = self.trial_budget or max(
                GLOBAL_TRIALS + LOCAL_TRIALS, LOCAL_TRIALS * math.ceil(done / LOCAL_TRIALS)
            )
        trials = max(usual, done)
        return Effort(smaller.trials + trials, smaller.steps + trials * self.steps)

    def value_of(self, result: Result) -> float:
        """Returns the validation result with its own sign."""
        is_negated = self.objective.higher_is_better and not self.objective.by_loss
        return -result.loss if is_negated else result.loss

    def trial_at(self, configuration: Configuration) -> Planned:
        """Returns the planned trial for a configuration."""
        if (name := identity(configuration)) not in self._planned:
            options = self.options.but(
                batch_size=configuration.get(BATCH_SIZE),
                step_hint=self._steps_at(configuration),
                max_global_steps=self._steps_at(configuration),
                eval_period_steps=self._period(configuration),
            )
            submission = load_submission(self.subject.submission)
            hparams = hparams_of(configuration)
            own = identity_of(self.subject.version, submission, options, hparams)
            self._planned[name] = Planned(self.title, self.folder, options, hparams, own)
        return self._planned[name]

    def _with_pruning(
        self, configuration: Configuration, earlier_curves: Sequence[Curve]
    ) -> Planned:
        """Returns a trial that stops if it diverges or lags far behind the earlier curves."""

        def reason_to_stop(
            step: int, metric: float | None, loss: float | None = None
        ) -> str | None:
            stage = self._stage(configuration, step)
            value = self.objective.signed(metric)
            # A healthy model's metric can be undefined, as a correlation is for constant outputs.
            has_finite_loss = loss is not None and math.isfinite(loss)
            if step > 1 and stage and value == math.inf and not has_finite_loss:
                return "It diverged."
            if should_prune(stage, value, earlier_curves):
                return f"After {stage}/{STAGES} of its steps, it was behind most earlier trials."
            return None

        column = f"validation/{self.objective.metric}"
        return dataclasses.replace(
            self.trial_at(configuration),
            pruner=lambda step, row: reason_to_stop(step, row[column], validation_loss(row)),
            would_prune=lambda outcome: bool(reason_to_stop(outcome.steps, outcome.validation)),
        )

    def _result(self, configuration: Configuration, outcome: Outcome, curve: Curve) -> Result:
        stage = self._stage(configuration, outcome.steps)
        if (loss := curve.get(stage, math.inf)) == math.inf or outcome.ending in (
            DIVERGED,
            CRASHED,
        ):
            return Result(configuration, 1, math.inf)
        return Result(
            configuration, 1 - stage / STAGES if outcome.ending == STOPPED_EARLY else 0, loss
        )

    def _steps_at(self, configuration: Configuration) -> int:
        assert self.options.batch_size
        size = self.options.batch_size
        return rescaled(self.steps, size, configuration.get(BATCH_SIZE, size))

    def _period(self, configuration: Configuration) -> int:
        """Returns the steps between evaluations. Coordinate descent needs only the last one."""
        return math.ceil(
            self._steps_at(configuration) / (1 if self.method == "coordinate" else STAGES)
        )

    def _stage(self, configuration: Configuration, step: float) -> int:
        return (
            STAGES
            if step == self._steps_at(configuration)
            else int(step // self._period(configuration))
        )

    def _curve(self, ended: Ended, configuration: Configuration) -> Curve:
        if ended.folder not in self._curves:
            by_step = self.objective.curve(ended.folder)
            self._curves[ended.folder] = {
                self._stage(configuration, s): x for s, x in by_step.items()
            }
        return self._curves[ended.folder]
