"""Finds, from the time that the device stands idle, how many repeats fit between fresh batches."""

import dataclasses

LAGGING = 0.5  # Idle time for each fresh batch, in steps, at which repeats begin.
_MARGIN = 0.15  # The idle time that is left, in steps, so that no fresh batch has to wait.


@dataclasses.dataclass
class EchoRateController:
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

    @property
    def is_pausing(self) -> bool:
        """Whether it has taken a raise back, and waits before the next try."""
        return self._pause > 0

    def stop(self) -> None:
        """Call when the buffer is freed. The next echoes start from none."""
        self.repeats = self._last_raise = 0.0

    def observe(self, idle: float, repeats: float) -> None:
        """Takes a window's idle time, in steps, and its repeats, both for each fresh batch."""
        if repeats < self.repeats:  # Something held them back, so the wait says little of the pace.
            if idle >= _MARGIN / 3:
                return
            self.repeats, self._last_raise = repeats, 0.0
        raised, self._last_raise = self._last_raise, 0.0
        if raised and idle > self._idle_before - raised / 3:
            self.repeats -= raised
            self._pause, self._next_pause = self._next_pause, 2 * self._next_pause
        elif idle < _MARGIN / 3:  # The loader is ahead, perhaps by far.
            self.repeats = max(self.repeats * 0.85 - 0.05, 0.0)
        elif self._pause:
            self._pause -= 1
        elif idle > LAGGING and self.repeats < self.limit:
            self._next_pause = 1 if raised else self._next_pause
            self._last_raise = min(idle - _MARGIN, self.limit - self.repeats)
            self._idle_before = idle
            self.repeats += self._last_raise
