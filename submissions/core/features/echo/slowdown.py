"""Notices when fresh batches have slowed down since the buffer began to fill."""

import collections
import statistics

_SLOWER = 1.25  # Times the seconds for a fresh batch before storing began.
# Windows. A loader delivers in bursts and its speed varies within an epoch, so medians are
# compared, and over about a thousand batches once there are so many.
_FEWEST, _MOST_BEFORE, _MOST_SINCE = 3, 8, 16
_REST = 512  # Fresh batches from a stop to the next try. It doubles with each stop.


class SlowdownTest:
    """Compares the seconds for a fresh batch while examples are stored with those before.

    The buffer takes memory from the page cache, which may have held the data set, and its copies
    take time from the loader. The loader may also have slowed for reasons of its own. So storing
    is tried again after a rest, and is then measured against the speed during that rest.
    """

    def __init__(self) -> None:
        self._before: collections.deque[float] = collections.deque(maxlen=_MOST_BEFORE)
        self._since: collections.deque[float] = collections.deque(maxlen=_MOST_SINCE)
        self._rests_until, self._rest = 0, _REST

    def allows_storing(self, count: int) -> bool:
        """Whether any rest is over at fresh batch `count`."""
        return count >= self._rests_until

    def observe_without_storing(self, seconds: float, lagged: bool) -> None:
        """Takes a window's seconds for each fresh batch. Only a lag shows the loader's speed."""
        self._since.clear()
        if lagged:
            self._before.append(seconds)
        else:
            self._before.clear()

    def observe_while_storing(self, seconds: float, count: int) -> None:
        """Takes the same of a window that stored examples and ended at fresh batch `count`."""
        if len(self._before) < _FEWEST:  # The buffer is still too small to matter.
            self._before.append(seconds)
            return
        self._since.append(seconds)
        usual = statistics.median(self._before)
        if len(self._since) >= _FEWEST and statistics.median(self._since) > _SLOWER * usual:
            self._rests_until, self._rest = count + self._rest, 2 * self._rest
