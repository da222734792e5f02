"""Coordinate descent over hyperparameters, as in Wen et al. 2025 (arXiv 2509.02046, section 3.2).

One hyperparameter at a time moves through a grid of values for as long as the result improves. So
the winner has a tried value on both sides, unless it has reached the limit of what is allowed.
"""

import contextlib
import math
from collections.abc import Callable, Sequence

from ..runner.plan.search_space import Choice, Configuration, Range, SearchSpace
from .quasi_random import Result
from .ranges import identity

LEARNING_RATE = "learning_rate"

# The factor between neighbouring values on a logarithmic scale.
_LEARNING_RATE_STEP, _OTHER_STEP = 2, 3
_LINEAR_STEPS = 4  # A linear range is cut into so many parts.
_TOLERANCE = 2e-4  # A smaller relative gain is no reason to move, or a plateau would never end.
_MOST_FAILED_STARTS = 4


class _OutOfTrials(Exception):
    """Ends the descent when the budget of trials is used up."""


class _Descent:
    def __init__(
        self,
        space: SearchSpace,
        start: Configuration,
        budget: int,
        attempt: Callable[[Configuration], Result],
    ) -> None:
        self._space = space
        self._budget = budget
        self._attempt = attempt
        self.tried: dict[str, Result] = {}
        self.best = self._result_at(start)

    def _result_at(self, configuration: Configuration) -> Result:
        if identity(configuration) not in self.tried:
            if len(self.tried) == self._budget:
                raise _OutOfTrials
            self.tried[identity(configuration)] = self._attempt(configuration)
        return self.tried[identity(configuration)]

    def _moves_to(self, hparam: str, value: object) -> bool:
        result = self._result_at(self.best.configuration | {hparam: value})
        gain = self.best.loss - result.loss
        if is_better := math.isfinite(result.loss) and gain > _TOLERANCE * abs(result.loss):
            self.best = result
        return is_better

    def leave_divergence(self) -> None:
        """Lowers the learning rate until a trial comes to a result."""
        axis = self._space.axes.get(LEARNING_RATE)
        configuration = self.best.configuration
        for _ in range(_MOST_FAILED_STARTS):
            if math.isfinite(self.best.loss) or not isinstance(axis, Range):
                return
            configuration = configuration | {
                LEARNING_RATE: max(configuration[LEARNING_RATE] / 8, axis.floor)
            }
            self.best = self._result_at(configuration)

    def improve(self, hparam: str) -> bool:
        """Moves one hyperparameter while the result improves, and returns whether it moved."""
        axis, before = self._space.axes[hparam], self.best
        if isinstance(axis, Choice):
            for value in axis.values:
                self._moves_to(hparam, value)
            return self.best is not before
        for direction in (1, -1):
            while self._moves_to(hparam, self._neighbour(hparam, axis, direction)):
                pass
            if self.best is not before:
                return True
        return False

    def _neighbour(self, hparam: str, axis: Range, direction: int) -> float:
        """Returns the next value in a direction, rounded to three significant digits."""
        value = self.best.configuration[hparam]
        if axis.log and hparam == LEARNING_RATE:
            value *= _LEARNING_RATE_STEP**direction
        elif axis.log and axis.ceiling < 1:  # A fraction moves by its odds, to stay below 1.
            odds = value / (1 - value) * _OTHER_STEP**direction
            value = odds / (1 + odds)
        elif axis.log:
            value *= _OTHER_STEP**direction
        else:
            value += direction * (axis.high - axis.low) / _LINEAR_STEPS
        for result in self.tried.values():  # Rounding must not make a new value of an old one.
            if math.isclose(result.configuration[hparam], value, rel_tol=0.01) and axis.log:
                return result.configuration[hparam]
        return min(max(float(f"{value:.3g}"), axis.floor), axis.ceiling)


def descend(
    space: SearchSpace,
    start: Configuration,
    hparam_names: Sequence[str],
    budget: int,
    attempt: Callable[[Configuration], Result],
) -> tuple[list[Result], Result]:
    """Runs coordinate descent, and returns the results of all trials and the best one.

    Every hyperparameter is searched once, and those that moved are searched again. The learning
    rate is searched before and after each of the two rounds, since its best value depends on the
    others.

    Args:
        space: The ranges. A value may leave one as far as its floor and its ceiling.
        start: The first configuration.
        hparam_names: The hyperparameters that may move.
        budget: The most trials.
        attempt: Runs a trial.
    """
    descent = _Descent(space, start, budget, attempt)
    learning_rate = [hparam for hparam in hparam_names if hparam == LEARNING_RATE]
    others = [hparam for hparam in hparam_names if hparam != LEARNING_RATE]
    with contextlib.suppress(_OutOfTrials):
        descent.leave_divergence()
        moved = [hparam for hparam in learning_rate + others if descent.improve(hparam)]
        for hparam in (
            learning_rate + [hparam for hparam in others if hparam in moved] + learning_rate
        ):
            descent.improve(hparam)
    return list(descent.tried.values()), descent.best
