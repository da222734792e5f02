"""The submission's clock, which a resume must not set back or on."""

import collections
import time
from collections.abc import Callable

from .compiles import compiles

_RECOMPILES = 4  # The step may have two programs, and averaged weights are swapped in and out.


class Clock:
    """After a resume, the first few calls that compile count as ordinary calls of their kind."""

    def __init__(self, resumed: bool) -> None:
        self._free_compiles = _RECOMPILES if resumed else 0
        self._unpaid: collections.Counter[str] = collections.Counter()
        self._spent, self._started = 0.0, 0.0

    def now(self) -> float:
        """Within a call, the seconds that all calls have taken so far."""
        return self._spent + time.perf_counter() - self._started

    def charge(self, kind: str, call: Callable[[], None]) -> float:
        """Makes the call, and returns the seconds to add to the trial's time."""
        self._started = time.perf_counter()
        with compiles() as compiled:
            call()
        elapsed = time.perf_counter() - self._started
        self._spent += elapsed
        if not compiled:
            return elapsed * (1 + self._unpaid.pop(kind, 0))
        if not self._free_compiles:
            return elapsed
        self._free_compiles -= 1
        self._unpaid[kind] += 1
        return 0.0
