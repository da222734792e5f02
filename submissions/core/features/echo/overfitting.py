"""Tells from the losses whether repeats teach the model more than their own examples."""

import math
from collections.abc import Sequence

import numpy as np

_PROBE = 1 / 3  # Repeats for each fresh batch, at first and at the least.
# A gap of so many times what a doubling of the fresh data gains. What is learnt by heart stays for
# long, so half of it counts as harmful until a run has earned more than one repeat.
_HARMFUL = 2.0
_REST = 512  # Fresh batches from a stop to the next try. It doubles while the tries fail.
_ERRORS = 2  # A verdict allows for so many standard errors.


class OverfittingTest:
    """Compares how much lower the loss is on repeats with how fast it falls on fresh examples.

    A model that learns its repeats by heart, as a large table does, shows a wide gap and little
    progress. Both are differences of losses, so neither the loss's unit nor its offset matters.

    Attributes:
        most: The repeats for each fresh batch that it allows. It is 0 while it rests.
    """

    def __init__(self) -> None:
        self.most = _PROBE
        self._fresh: list[tuple[int, float]] = []  # Losses, by the count of fresh batches.
        self._rests_until, self._rest = 0, _REST

    def observe(
        self, count: int, fresh: Sequence[float], repeated: Sequence[float], repeats: float
    ) -> None:
        """Takes a window's losses. It ends at fresh batch `count`, and had `repeats` for each."""
        self._fresh += enumerate(fresh, count + 1 - len(fresh))
        self._fresh = [point for point in self._fresh if 2 * point[0] >= count]
        if not self.most and count >= self._rests_until:
            self.most = _PROBE
        if min(len(fresh), len(repeated)) < 3:
            return
        error = math.sqrt(sum(np.var(x, ddof=1) / len(x) for x in (fresh, repeated)))
        gap, progress = np.mean(fresh) - np.mean(repeated) - _ERRORS * error, self._progress()
        mark = progress * (_HARMFUL if repeats > 1 else _HARMFUL / 2)
        if gap <= mark / 2:
            self.most, self._rest = max(self.most, 3 * repeats), _REST
        elif gap > mark:  # At the mark it halves them, and beyond it cuts more.
            self.most = float(repeats / 2 * (mark / gap) ** 2)
        if self.most < _PROBE:
            self.most, self._rests_until, self._rest = 0, count + self._rest, 2 * self._rest

    def _progress(self) -> float:
        """The most by which the fresh loss may be falling with each doubling of the fresh data."""
        counts, losses = np.transpose(self._fresh)
        (slope, _), covariance = np.polyfit(np.log2(counts), losses, 1, cov=True)
        return max(_ERRORS * math.sqrt(covariance[0, 0]) - slope, 0)
