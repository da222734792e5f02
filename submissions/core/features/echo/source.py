"""Hands out each step's batch: the loader's next one, or while that lags, earlier examples."""

import dataclasses
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from ...step import Metrics, TrainState
from ...workload import Batch
from .buffer import Buffer
from .control import LAGGING, EchoRateController, OverfittingTest, SlowdownTest, free_bytes

_LOG = logging.getLogger(__name__)
# Fresh batches between two decisions. Windows grow by 4, until they span a loader's bursts.
_FIRST_WINDOW, _LAST_WINDOW = 4, 64
_TIMED_STEPS = 3
_SHORTEST_WAIT = 2e-3  # Seconds. A queue whose mean wait is shorter is never taken to lag.


@dataclasses.dataclass
class _Window:
    """The measurements between two decisions."""

    began: float
    length: int
    fresh: int = 0
    steps: int = 0
    waited: float = 0.0  # Seconds inside the queue.
    step_seconds: list[float] = dataclasses.field(default_factory=list)
    results: list[tuple[bool, Metrics]] = dataclasses.field(default_factory=list)


class Echo:
    """Echoes batches while the loader lags (Choi et al. 2019, arXiv 1907.05550).

    It times the queue, and never asks it for a batch ahead of time. The host runs ahead of the
    device, so a wait in the queue need not leave the device idle. Once the waits are long, it
    therefore also times a few steps of each window. It stores examples only while the device stands
    idle for long enough that echoes will follow, and while that does not slow the loader down.
    Several processes decide together at each window's end, and so echo at the same steps.

    Attributes:
        is_echo: Whether the last batch that it handed out was an echo.
        counts: The fresh and the echoed batches that have been trained on.
        clock: Gives the seconds.
    """

    def __init__(
        self, limit: float, batches: int | None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.is_echo = False
        self.clock = clock
        self.counts = {"fresh_batches": 0, "echoed_batches": 0}
        self._controller = EchoRateController(limit)
        self._buffer = Buffer()
        self._overfitting = OverfittingTest()
        self._slowdown = SlowdownTest()
        self._max_batches = batches or math.inf
        self._capacity = 0  # The batches that the buffer may hold. At 0, nothing is stored.
        self._echoes_due = 0.0  # Before the next fresh batch. A fraction carries over.
        self._arrived: Batch | None = None  # It is stored once its own step is under way.
        self._batch_bytes = 1
        self._fresh_count = 0
        self._window: _Window | None = None
        self._has_waited = self._is_timed = False
        self._timed_since: float | None = None
        self._paused_at: float | None = None

    @property
    def is_due(self) -> bool:
        """Whether the next batch will be an echo."""
        return bool(self._echoes_due >= 1) and (len(self._buffer) > 0 or self._arrived is not None)

    def note(self, metrics: Metrics) -> None:
        """Takes the metrics of each step, just after it is queued."""
        self.counts["echoed_batches" if self.is_echo else "fresh_batches"] += 1
        if self._window and self._has_waited:
            self._window.results.append((self.is_echo, metrics))

    def resume(self, state: TrainState) -> None:
        """Takes the counts from a restored state."""
        echoed, taken = int(state["repeats"]), int(state["step"]) + int(state["skipped"])
        self.counts = {"fresh_batches": taken - echoed, "echoed_batches": echoed}
        if echoed:
            _LOG.warning("The examples for echoes are not saved, so their buffer starts empty.")

    def pause(self) -> None:
        """Stops the clock for an evaluation, whose time says nothing about the loader."""
        if self._paused_at is None:
            self._store()  # No copy may run on into the evaluation.
            self._paused_at, self._timed_since = self.clock(), None

    def next_batch(
        self, queue: Iterator[Batch], step: int, wait_for_device: Callable[[], object]
    ) -> Batch:
        """Returns an echoed batch if one is due, and else the queue's next one."""
        self._fresh_count = self._fresh_count or step  # A resumed run has had about so many.
        window = self._current_window(wait_for_device)
        self._store()
        self.is_echo = self.is_due
        if self.is_echo:
            self._echoes_due -= 1
            batch = self._buffer.draw(np.random.default_rng([self._fresh_count, window.steps]))
        else:
            asked = self.clock()
            batch = next(queue)
            window.waited += self.clock() - asked
            window.fresh += 1
            self._fresh_count += 1
            self._echoes_due = self._echoes_due % 1 + self._echoes
            self._receive(batch)
        window.steps += 1
        if self._has_waited and len(window.step_seconds) < _TIMED_STEPS:
            wait_for_device()
            self._timed_since = self.clock()
        return batch

    @property
    def _echoes(self) -> float:
        return min(self._controller.echoes, self._overfitting.max_echoes)

    def _receive(self, batch: Batch) -> None:
        leaves = jax.tree.leaves(batch)
        if self._window and self._window.fresh == 1:
            self._batch_bytes = max(sum(getattr(leaf, "nbytes", 0) for leaf in leaves), 1)
        if self._capacity:
            self._arrived = batch
            for leaf in leaves:
                if isinstance(leaf, jax.Array):
                    leaf.copy_to_host_async()

    def _store(self) -> None:
        if self._arrived is not None:
            self._buffer.add(self._arrived, self._capacity)
            self._arrived = None

    def _current_window(self, wait_for_device: Callable[[], object]) -> _Window:
        window, paused_at, self._paused_at = self._window, self._paused_at, None
        if window and paused_at is not None:
            window.began += self.clock() - paused_at
        if window and self._timed_since is not None:
            wait_for_device()
            window.step_seconds.append(self.clock() - self._timed_since)
            self._timed_since = None
        if window and (window.fresh < window.length or self.is_due):
            return window
        if window:
            self._end_window(window)
        length = min(window.length + 4, _LAST_WINDOW) if window else _FIRST_WINDOW
        self._window = _Window(self.clock(), length)
        return self._window

    def _end_window(self, window: _Window) -> None:
        """Sets the number of echoes and the buffer's capacity from a window's measurements."""
        elapsed = self.clock() - window.began
        idle = -math.inf  # The device's idle time for each fresh batch, in steps, if it was timed.
        is_long = window.waited > max(elapsed / 4, _SHORTEST_WAIT * window.fresh)
        if window.step_seconds:
            step = max(statistics.median(window.step_seconds), 1e-9)
            idle = min(window.waited, elapsed - window.steps * step) / window.fresh / step
        is_in_use = is_long or self._has_waited or self._controller.echoes
        capacity = self._buffer_capacity() if is_in_use else math.inf
        # The slowest process decides, and the one with the least memory.
        lag, idle, negative_capacity, seconds = _max_over_processes(
            is_long, idle, -capacity, elapsed / window.fresh
        )
        echoes = self._echoes
        is_idle = bool(lag and idle > LAGGING)
        if self._capacity:
            self._slowdown.observe_while_storing(seconds, self._fresh_count)
        else:
            self._slowdown.observe_without_storing(seconds, is_idle)
        # Echoes begin only after a window of storing, so that they have examples to draw from.
        if idle > -math.inf and (lag or echoes) and (self._capacity or self._controller.is_pausing):
            self._controller.observe(idle, echoes)
        losses: dict[bool, list[float]] = {False: [], True: []}  # By whether it was an echo.
        for is_echo, metrics in window.results:
            if not (numbers := metrics.read())["consecutive_skips"]:
                losses[is_echo].append(numbers["loss"])
        self._overfitting.observe(
            count=self._fresh_count, fresh=losses[False], echoed=losses[True], echoes=echoes
        )
        self._has_waited = bool(self._overfitting.max_echoes and (lag or self._controller.echoes))
        # Until the first steps have been timed, the wait is all that there is to go by.
        self._is_timed |= idle > -math.inf
        may_begin = (is_idle or not self._is_timed) and not self._controller.is_pausing
        is_likely = self._controller.echoes or may_begin
        stores = self._has_waited and is_likely and self._slowdown.allows_storing(self._fresh_count)
        self._capacity = int(-negative_capacity) if stores else 0
        if not self._capacity:
            self._controller.stop()
            self._buffer = Buffer()
            self._arrived = None
            self._echoes_due = 0.0

    def _buffer_capacity(self) -> int:
        """Returns how many batches fit in half of the memory that would be free without them.

        It assumes that new batches can't be compressed, and that all processes share this host.
        """
        kept = len(self._buffer)
        spare = (free_bytes() - self._buffer.nbytes) / (1 + jax.process_count())
        each = self._batch_bytes if spare > 0 or not kept else self._buffer.nbytes / kept
        return int(min(max(kept + spare // each, 0), self._max_batches))


def _max_over_processes(*numbers: float) -> list[float]:
    """Returns each number's largest value among the processes."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.float32)).max(0).tolist()
