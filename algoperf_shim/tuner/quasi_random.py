"""The quasi-random search, and the rule by which it prunes trials that lag."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from submissions.core.hyperparameters import is_number

from ..runner.plan.search_space import Configuration, Range, SearchSpace
from .ranges import identity

TRIAL_FRACTION = (
    0.75  # A trial's length as a fraction of the step hint, as for the official targets.
)
# The trials over the whole space, in each round near the best one, and in all.
GLOBAL_TRIALS, LOCAL_TRIALS, MAX_SEARCH_TRIALS = 16, 8, 48
STAGES = 6  # A trial is evaluated after each of so many equal parts.

# How far a local round looks from the best configuration, as a fraction of each range.
_LOCAL_RADIUS = 0.15
_DRAWS = 50  # The draws for each new configuration, after which the space counts as exhausted.
_PRUNED_STAGES = range(1, 5)
_MIN_FINISHED_TRIALS = 3

Curve = Mapping[int, float]  # The loss by stage.


class Result(NamedTuple):
    """The result of a trial. Its loss is the validation metric, negated if higher is better."""

    configuration: Configuration
    fraction_left: float  # The fraction of its steps that it did not take, or 1 if it failed.
    loss: float

    @property
    def rank(self) -> tuple[float, float]:
        """Returns a sort key that puts finished trials first, and then the lowest loss."""
        return self.fraction_left, self.loss


class Edge(NamedTuple):
    """A hyperparameter whose best value is the lowest or the highest that was tried."""

    hparam: str
    side: str  # "lowest" or "highest"


def best_of(results: Sequence[Result]) -> Result:
    """Returns the best result, preferring trials that ran to their end."""
    return min(results, key=lambda result: result.rank)


def edges(best: Configuration, tried: Sequence[Configuration]) -> list[Edge]:
    """Returns the hyperparameters whose value in `best` is the lowest or highest tried.

    A value of 0 does not count as the lowest, since no search goes below it.
    """
    found = []
    for hparam, value in best.items():
        others = [
            configuration[hparam] for configuration in tried if is_number(configuration[hparam])
        ]
        if is_number(value) and min(others) < max(others):
            if value == min(others) and value != 0:
                found.append(Edge(hparam, "lowest"))
            if value == max(others):
                found.append(Edge(hparam, "highest"))
    return found


def explore(
    space: SearchSpace, budget: int | None, attempt: Callable[[Configuration], Result]
) -> list[Result]:
    """Runs a quasi-random search, first over the whole space and then near the best trial.

    Without a budget, the local rounds go on until each hyperparameter of the best configuration has
    tried values on both sides of it, or has reached its limit.
    """
    if space.listed is not None:
        return [attempt(configuration) for configuration in space.listed[:budget]]
    from scipy.stats import qmc

    sequence = qmc.Halton(len(space.varied), rng=0)
    units: dict[str, np.ndarray] = {}
    results: list[Result] = []

    def fresh(centre: np.ndarray | float, radius: float, draws: int) -> Iterator[Configuration]:
        for _ in range(draws):
            unit = centre + radius * (2 * sequence.random(1)[0] - 1)
            configuration = space.at(list(unit))
            if identity(configuration) not in units:
                units[identity(configuration)] = unit
                yield configuration

    def run_round(centre: np.ndarray | float, radius: float, count: int) -> bool:
        before = len(results)
        results.extend(map(attempt, itertools.islice(fresh(centre, radius, _DRAWS * count), count)))
        return len(results) > before

    global_trials = (
        max(budget * GLOBAL_TRIALS // (GLOBAL_TRIALS + LOCAL_TRIALS), 1)
        if budget
        else GLOBAL_TRIALS
    )
    run_round(centre=0.5, radius=0.5, count=global_trials)
    while (left := (budget or MAX_SEARCH_TRIALS) - len(results)) and (
        best := best_of(results)
    ).fraction_left == 0:
        if (
            not budget
            and len(results) >= GLOBAL_TRIALS + LOCAL_TRIALS
            and not _can_go_on(space, results)
        ):
            break
        count = min(LOCAL_TRIALS - (len(results) - global_trials) % LOCAL_TRIALS, left)
        if not (
            run_round(units[identity(best.configuration)], _LOCAL_RADIUS, count)
            or run_round(centre=0.5, radius=0.5, count=count)
        ):
            break
    return results


def _can_go_on(space: SearchSpace, results: Sequence[Result]) -> bool:
    best = best_of(results).configuration
    return any(
        isinstance(axis := space.axes[hparam], Range)
        and best[hparam] != (axis.floor if side == "lowest" else axis.ceiling)
        for hparam, side in edges(best, [result.configuration for result in results])
    )


def should_prune(stage: int, loss: float, earlier: Sequence[Curve]) -> bool:
    """Returns whether a trial is worse at this stage than both the median and the best trial.

    The median is over the earlier trials that got as far, and the best is among the finished ones.
    """
    finished = [c for c in earlier if math.isfinite(c.get(STAGES, math.inf)) and stage in c]
    if stage not in _PRUNED_STAGES or len(finished) < _MIN_FINISHED_TRIALS:
        return False
    leader = min(finished, key=lambda curve: curve[STAGES])
    return loss > max(statistics.median(c[stage] for c in earlier if stage in c), leader[stage])
