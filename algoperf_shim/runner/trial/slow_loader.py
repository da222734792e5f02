"""Simulates a data loader whose workers can't keep up with the step."""

import collections
import time
from collections.abc import Callable, Iterator

from ...workloads.batches import Batch

# As in the official speech workloads.
WORKERS, READY = 4, 40


class SlowLoader(Iterator[Batch]):
    """Delivers a batch every `seconds` on average, in bursts. It needs no threads.

    Its workers go on for as long as `clock` runs, until their buffer is full. The shim gives it
    the submission's clock, or else its frequent, untimed evaluations would hide the waits.
    """

    def __init__(
        self,
        queue: Iterator[Batch],
        seconds: float,
        clock: Callable[[], float] = time.perf_counter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._queue = queue
        self._seconds = seconds
        self._clock = clock
        self._sleep = sleep
        self._due: collections.deque[float] = collections.deque()  # When each batch is ready.

    def __next__(self) -> Batch:
        if not self._due:
            for _ in range(READY):
                self._order()
        batch = next(self._queue)
        self._sleep(max(self._due.popleft() - self._clock(), 0))
        self._order()
        return batch

    def _order(self) -> None:
        """Schedules one more batch. The workers take turns, and each starts when it is free."""
        free = self._due[-WORKERS] if len(self._due) >= WORKERS else 0.0
        self._due.append(max(free, self._clock()) + WORKERS * self._seconds)
