"""Decides how many batches to echo, from the idle time, the losses and the free memory."""

import collections
import dataclasses
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

LAGGING = 0.5  # Idle time for each fresh batch, in steps, at which echoing begins.
_MARGIN = 0.15  # The idle time that is left, in steps, so that no fresh batch has to wait.
_FIRST_BACKOFF = 512  # Fresh batches from a stop to the next try. It doubles with each stop.

_FEWEST_ECHOES = 1 / 3  # For each fresh batch. Echoing starts here, and stops below it.
# The loss gap that is harmful, as a multiple of what a doubling of the fresh data gains.
# Memorisation is slow to undo, so the threshold is half of this up to one echo per fresh batch.
_HARMFUL_GAP = 2.0
_STANDARD_ERRORS = 2  # The allowance for noise in the losses.

_SLOWDOWN = 1.25  # Storing stops if it multiplies the time for a fresh batch by more than this.
# A loader delivers in bursts and its speed varies within an epoch. So medians are compared, over
# up to about a thousand batches.
_FEWEST_WINDOWS, _WINDOWS_BEFORE, _WINDOWS_SINCE = 3, 8, 16

_ASSUMED_FREE_BYTES = 2**30  # On a system other than Linux.
# For cgroups v2 and v1: the controller's name, the folder, and the files of the limit and the use.
_CGROUPS = (
    ("", "sys/fs/cgroup", "memory.max", "memory.current"),
    ("memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


@dataclasses.dataclass
class EchoRateController:
    """Finds how many echoes fit between two fresh batches.

    A loader that works only while it is asked takes as long however many steps come between. So an
    increase that does not shorten the idle time is undone, and the next try waits twice as long.
    """

    limit: float
    echoes: float = 0.0
    _last_increase: float = 0.0
    _idle_before: float = 0.0
    _pause: int = 0
    _next_pause: int = 1

    @property
    def is_pausing(self) -> bool:
        """Whether it has undone an increase, and waits before the next try."""
        return self._pause > 0

    def stop(self) -> None:
        """Resets the echoes to none, for when the buffer is freed."""
        self.echoes = self._last_increase = 0.0

    def observe(self, idle: float, echoes: float) -> None:
        """Takes a window's idle time, in steps, and its echoes, both for each fresh batch."""
        if echoes < self.echoes:  # Another limit held, so the idle time says little about this one.
            if idle >= _MARGIN / 3:
                return
            self.echoes, self._last_increase = echoes, 0.0
        increase, self._last_increase = self._last_increase, 0.0
        if increase and idle > self._idle_before - increase / 3:
            self.echoes -= increase
            self._pause = self._next_pause
            self._next_pause *= 2
        elif idle < _MARGIN / 3:  # The loader is ahead, perhaps by far.
            self.echoes = max(self.echoes * 0.85 - 0.05, 0.0)
        elif self._pause:
            self._pause -= 1
        elif idle > LAGGING and self.echoes < self.limit:
            self._next_pause = 1 if increase else self._next_pause
            self._last_increase = min(idle - _MARGIN, self.limit - self.echoes)
            self._idle_before = idle
            self.echoes += self._last_increase


class OverfittingTest:
    """Compares how much lower the loss is on echoes with how fast it falls on fresh examples.

    A model that memorises echoed examples, as a large embedding does, shows a wide gap and little
    progress. Both are differences of losses, so neither the loss's unit nor its offset matters.

    Attributes:
        max_echoes: The echoes for each fresh batch that it allows. It is 0 while it backs off.
    """

    def __init__(self) -> None:
        self.max_echoes = _FEWEST_ECHOES
        self._fresh: list[tuple[int, float]] = []  # Losses, by the count of fresh batches.
        self._retry_at, self._backoff = 0, _FIRST_BACKOFF

    def observe(
        self, count: int, fresh: Sequence[float], echoed: Sequence[float], echoes: float
    ) -> None:
        """Takes a window's losses. It ends at fresh batch `count`, and had `echoes` for each."""
        self._fresh += enumerate(fresh, count + 1 - len(fresh))
        self._fresh = [point for point in self._fresh if 2 * point[0] >= count]
        if not self.max_echoes and count >= self._retry_at:
            self.max_echoes = _FEWEST_ECHOES
        if min(len(fresh), len(echoed)) < 3:
            return
        error = math.sqrt(sum(np.var(x, ddof=1) / len(x) for x in (fresh, echoed)))
        gap = np.mean(fresh) - np.mean(echoed) - _STANDARD_ERRORS * error
        threshold = self._progress() * (_HARMFUL_GAP if echoes > 1 else _HARMFUL_GAP / 2)
        if gap <= threshold / 2:
            self.max_echoes = max(self.max_echoes, 3 * echoes)
            self._backoff = _FIRST_BACKOFF
        elif gap > threshold:  # Halve the echoes at the threshold, and cut more beyond it.
            self.max_echoes = float(echoes / 2 * (threshold / gap) ** 2)
        if self.max_echoes < _FEWEST_ECHOES:
            self.max_echoes = 0
            self._retry_at = count + self._backoff
            self._backoff *= 2

    def _progress(self) -> float:
        """Returns an upper bound on the fresh loss's fall for each doubling of the fresh data."""
        counts, losses = np.transpose(self._fresh)
        (slope, _), covariance = np.polyfit(np.log2(counts), losses, 1, cov=True)
        return max(_STANDARD_ERRORS * math.sqrt(covariance[0, 0]) - slope, 0)


class SlowdownTest:
    """Compares the seconds for a fresh batch while examples are stored with those before.

    The buffer takes memory from the page cache, which may have held the data set, and its copies
    take time from the loader. The loader may also have slowed for reasons of its own. So storing
    is tried again after a back-off, and is then measured against the speed during that back-off.
    """

    def __init__(self) -> None:
        self._before: collections.deque[float] = collections.deque(maxlen=_WINDOWS_BEFORE)
        self._since: collections.deque[float] = collections.deque(maxlen=_WINDOWS_SINCE)
        self._retry_at, self._backoff = 0, _FIRST_BACKOFF

    def allows_storing(self, count: int) -> bool:
        """Returns whether any back-off is over at fresh batch `count`."""
        return count >= self._retry_at

    def observe_without_storing(self, seconds: float, lagged: bool) -> None:
        """Takes a window's seconds for each fresh batch. Only a lag shows the loader's speed."""
        self._since.clear()
        if lagged:
            self._before.append(seconds)
        else:
            self._before.clear()

    def observe_while_storing(self, seconds: float, count: int) -> None:
        """Takes the same for a window that stored examples and ended at fresh batch `count`."""
        if len(self._before) < _FEWEST_WINDOWS:  # The buffer is still too small to matter.
            self._before.append(seconds)
            return
        self._since.append(seconds)
        usual = statistics.median(self._before)
        if (
            len(self._since) >= _FEWEST_WINDOWS
            and statistics.median(self._since) > _SLOWDOWN * usual
        ):
            self._retry_at = count + self._backoff
            self._backoff *= 2


def free_bytes(root: Path = Path("/")) -> int:
    """Returns the host's free memory, within any container's limit. Page cache counts as free."""
    available = _read_number(root / "proc/meminfo", "MemAvailable:")
    return max(min([available * 1024 or _ASSUMED_FREE_BYTES, *_free_in_cgroups(root)]), 0)


def _free_in_cgroups(root: Path) -> Iterator[int]:
    """Yields what is left under the limit of the process's cgroup, and of each one above it."""
    for controller, top, limit, used in _CGROUPS:
        own = re.search(
            rf"^\d+:{controller}:/(.*)$", _read_text(root / "proc/self/cgroup"), re.MULTILINE
        )
        path = Path(own[1] if own else "")
        for folder in (root / top / part for part in (path, *path.parents)):
            if (most := _read_text(folder / limit).strip()).isdigit():
                # A file that is read twice becomes active. The kernel can reclaim it all the same.
                lists = ("(?:total_)?inactive_file", "(?:total_)?active_file")
                cached = sum(_read_number(folder / "memory.stat", name) for name in lists)
                yield int(most) - int(_read_text(folder / used) or 0) + cached


def _read_number(path: Path, name: str) -> int:
    return max(map(int, re.findall(rf"^{name} +(\d+)", _read_text(path), re.MULTILINE)), default=0)


def _read_text(path: Path) -> str:
    return path.read_text("utf-8") if path.is_file() else ""
