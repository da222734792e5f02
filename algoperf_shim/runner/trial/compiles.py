"""Notes what XLA compiles, and forgets it, so that each trial pays for its own compile."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import jax

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_compiles: list[str] = []


def _listen(event: str, duration_secs: float, **details: object) -> None:
    if event == _COMPILE_EVENT:
        _compiles.append(str(details.get("fun_name")))


jax.monitoring.register_event_duration_secs_listener(_listen)


@contextmanager
def compiles() -> Iterator[list[str]]:
    """Gives a list that, after the block, names each function that XLA compiled in it."""
    start = len(_compiles)
    names: list[str] = []
    yield names
    names += _compiles[start:]


def forget_compiles() -> None:
    # jaxlib 0.7.0 crashes if a jitted function dies while the caches are being cleared
    # (jax-ml/jax, issue 30517). So every object is held until that is over.
    held = gc.get_objects()
    jax.clear_caches()
    held.clear()
