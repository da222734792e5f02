"""The trial: fills the time that a slow loader leaves with steps on earlier batches."""

import collections
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from .workload import Batch

BUFFER_BYTES = 2**31  # On one device, or on the host for NumPy arrays.

# Fresh batches between two decisions. The windows grow by 4, so that they come to span any bursts.
_FIRST_WINDOW, _LAST_WINDOW = 8, 64
_TIMED_STEPS = 3
_LAGGING = 0.5  # Idle time for each fresh batch, in steps, at which repeats begin.
_SHORTEST_WAIT = 2e-3  # Seconds. A queue whose mean wait is shorter is never taken to lag.
_MARGIN = 0.15  # The idle time that is left, in steps, so that no fresh batch has to wait.
_CANDIDATES = 2  # Of so many batches drawn at random, the less used one is repeated.


@dataclasses.dataclass
class Governor:
    """Finds how many repeats fit between two fresh batches.

    A loader that works only while it is asked takes as long however many steps come between. So a
    raise that does not shorten the idle time is taken back, and the next try waits twice as long.
    """

    limit: float
    repeats: float = 0.0
    _last_raise: float = 0.0
    _idle_before: float = 0.0
    _pause: int = 0
    _next_pause: int = 1

    def observe(self, idle: float) -> None:
        """Takes a window's idle time for each fresh batch, in steps."""
        raised, self._last_raise = self._last_raise, 0.0
        if raised and idle > self._idle_before - raised / 3:
            self.repeats -= raised
            self._pause, self._next_pause = self._next_pause, 2 * self._next_pause
        elif idle < _MARGIN / 3:  # The loader is ahead, perhaps by far.
            self.repeats = max(self.repeats * 0.85 - 0.05, 0.0)
        elif self._pause:
            self._pause -= 1
        elif idle > _LAGGING and self.repeats < self.limit:
            self._next_pause = 1 if raised else self._next_pause
            self._last_raise = min(idle - _MARGIN, self.limit - self.repeats)
            self._idle_before = idle
            self.repeats += self._last_raise


@dataclasses.dataclass
class _Window:
    began: float
    length: int
    fresh: int = 0
    steps: int = 0
    waited: float = 0.0  # Seconds inside the queue.
    step_seconds: list[float] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Kept:
    batch: Batch
    uses: int = 1


class Echo:
    """Data echoing (Choi et al. 2019, arXiv 1907.05550), at the pace that the loader dictates.

    It times the queue, and never asks it for a batch ahead of time. The host runs ahead of the
    device, so a wait in the queue need not leave the device idle. Once the waits are long, it
    therefore also times a few steps of each window, and only those make the host wait.

    Attributes:
        is_repeat: Whether the last batch that it handed out was a repeat.
    """

    def __init__(
        self, limit: float, batches: int, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.is_repeat = False
        self._governor, self._clock = Governor(limit), clock
        self._kept: collections.deque[_Kept] = collections.deque()
        self._most_kept, self._owed = batches, 0.0
        self._window: _Window | None = None
        self._has_waited = False
        self._timed_since: float | None = None
        self._paused_at: float | None = None

    def pause(self) -> None:
        """Call before an evaluation, whose time says nothing about the loader."""
        if self._paused_at is None:
            self._paused_at, self._timed_since = self._clock(), None

    def next_batch(
        self, queue: Iterator[Batch], step: int, wait_for_device: Callable[[], object]
    ) -> Batch:
        window = self._current_window(wait_for_device)
        self.is_repeat = self._owed >= 1
        if self.is_repeat:
            self._owed -= 1
            batch = self._repeat(step)
        else:
            asked = self._clock()
            batch = next(queue)
            window.waited += self._clock() - asked
            window.fresh += 1
            self._owed += self._governor.repeats
            self._keep(batch)
        window.steps += 1
        if self._has_waited and len(window.step_seconds) < _TIMED_STEPS:
            wait_for_device()
            self._timed_since = self._clock()
        return batch

    def _current_window(self, wait_for_device: Callable[[], object]) -> _Window:
        window, paused_at, self._paused_at = self._window, self._paused_at, None
        if window and paused_at is not None:
            window.began += self._clock() - paused_at
        if window and self._timed_since is not None:
            wait_for_device()
            window.step_seconds.append(self._clock() - self._timed_since)
            self._timed_since = None
        if window and (window.fresh < window.length or self._owed >= 1):
            return window
        if window:
            self._conclude(window)
        length = min(window.length + 4, _LAST_WINDOW) if window else _FIRST_WINDOW
        self._window = _Window(self._clock(), length)
        return self._window

    def _conclude(self, window: _Window) -> None:
        elapsed = self._clock() - window.began
        is_long = window.waited > max(elapsed / 4, _SHORTEST_WAIT * window.fresh)
        if window.step_seconds and (is_long or self._governor.repeats):
            step = max(statistics.median(window.step_seconds), 1e-9)
            idle = min(window.waited, elapsed - window.steps * step)
            self._governor.observe(idle / window.fresh / step)
        self._has_waited = is_long or self._governor.repeats > 0

    def _keep(self, batch: Batch) -> None:
        self._kept.append(_Kept(batch))
        room = max(BUFFER_BYTES // max(sum(map(_bytes, jax.tree.leaves(batch))), 1), 1)
        while len(self._kept) > min(self._most_kept, room):
            self._kept.popleft()

    def _repeat(self, step: int) -> Batch:
        drawn = np.random.default_rng(step).integers(len(self._kept), size=_CANDIDATES)
        chosen = min((self._kept[index] for index in drawn), key=lambda kept: kept.uses)
        chosen.uses += 1
        return chosen.batch


def _bytes(leaf: object) -> int:
    if isinstance(leaf, jax.Array):
        return leaf.addressable_data(0).nbytes
    return getattr(leaf, "nbytes", 0)
