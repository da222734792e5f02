"""The submission's clock, which charges a resumed trial as much as an unbroken one."""

import collections
import time
from collections.abc import Callable

from .compiles import compiles

_RECOMPILES = 4  # The step may have two programs, and averaged weights are swapped in and out.


class Clock:
    """Times the calls to a submission.

    After a resume, the first few calls that compile are charged as the next call of their kind that
    does not, since an unbroken trial would not compile again.
    """

    def __init__(self, resumed: bool) -> None:
        self._free_compiles = _RECOMPILES if resumed else 0
        self._unpaid: collections.Counter[str] = collections.Counter()
        self._spent, self._started = 0.0, 0.0

    def now(self) -> float:
        """Returns the seconds that all calls have taken, including the one under way."""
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
