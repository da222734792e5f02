"""Which points to try, and which trials to give up. It all follows from the results so far."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from submissions.core.hyperparameters import is_number

from ..runner.plan.search_space import Point, Range, SearchSpace
from .ranges import identity

HORIZON = 0.75  # Of the step hint, as for the official targets.
BROAD, NEAR, MOST = 16, 8, 48  # Trials over the ranges, in each round near the best, and in all.
STAGES = 6  # A trial is evaluated after each of so many equal parts.

_REACH = 0.15  # How far a round looks from the best point, as a share of each range.
_DRAWS = 50  # For each new point, before a space counts as used up.
_JUDGED_STAGES = range(1, 5)
_FINISHERS_FIRST = 3

Curve = Mapping[int, float]  # The loss by stage.


class Result(NamedTuple):
    """A trial. Its loss is the validation metric, negated if that should be high."""

    point: Point
    undone: float  # The share of its steps that it did not take. It is 1 if it failed.
    loss: float

    @property
    def rank(self) -> tuple[float, float]:
        return self.undone, self.loss


class Edge(NamedTuple):
    key: str
    side: str  # "lowest" or "highest"


def best_of(results: Sequence[Result]) -> Result:
    return min(results, key=lambda result: result.rank)


def edges(best: Point, tried: Sequence[Point]) -> list[Edge]:
    """The keys in which `best` has tried values on one side only. Nothing is sought below 0."""
    found = []
    for key, value in best.items():
        others = [point[key] for point in tried if is_number(point[key])]
        if is_number(value) and min(others) < max(others):
            found += [Edge(key, "lowest")] * (value == min(others) != 0)
            found += [Edge(key, "highest")] * (value == max(others))
    return found


def explore(
    space: SearchSpace, budget: int | None, attempt: Callable[[Point], Result]
) -> list[Result]:
    """Tries quasi-random points, and then rounds near the best one.

    Without a budget, rounds go on until every key of the best point has tried values on both
    sides of it, or has reached its limit.
    """
    if space.listed is not None:
        return [attempt(point) for point in space.listed[:budget]]
    from scipy.stats import qmc

    sequence = qmc.Halton(len(space.varied), rng=0)
    units: dict[str, np.ndarray] = {}
    results: list[Result] = []

    def fresh(centre: np.ndarray | float, reach: float, draws: int) -> Iterator[Point]:
        for _ in range(draws):
            unit = centre + reach * (2 * sequence.random(1)[0] - 1)
            if units.setdefault(identity(point := space.at(list(unit))), unit) is unit:
                yield point

    def play(centre: np.ndarray | float, reach: float, count: int) -> bool:
        before = len(results)
        results.extend(map(attempt, itertools.islice(fresh(centre, reach, _DRAWS * count), count)))
        return len(results) > before

    broad = max(budget * BROAD // (BROAD + NEAR), 1) if budget else BROAD
    play(0.5, 0.5, broad)
    while (left := (budget or MOST) - len(results)) and (best := best_of(results)).undone == 0:
        if not budget and len(results) >= BROAD + NEAR and not _can_go_on(space, results):
            break
        count = min(NEAR - (len(results) - broad) % NEAR, left)
        if not (play(units[identity(best.point)], _REACH, count) or play(0.5, 0.5, count)):
            break
    return results


def _can_go_on(space: SearchSpace, results: Sequence[Result]) -> bool:
    best = best_of(results).point
    return any(
        isinstance(axis := space.axes[key], Range)
        and best[key] != (axis.floor if side == "lowest" else axis.ceiling)
        for key, side in edges(best, [result.point for result in results])
    )


def is_hopeless(stage: int, loss: float, earlier: Sequence[Curve]) -> bool:
    """Whether a trial lags both the median of those that got as far, and the best finished one."""
    finished = [c for c in earlier if math.isfinite(c.get(STAGES, math.inf)) and stage in c]
    if stage not in _JUDGED_STAGES or len(finished) < _FINISHERS_FIRST:
        return False
    leader = min(finished, key=lambda curve: curve[STAGES])
    return loss > max(statistics.median(c[stage] for c in earlier if stage in c), leader[stage])
