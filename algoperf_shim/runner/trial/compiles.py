"""Notes what XLA compiles, and decides whether a trial may reuse what was compiled before."""

import gc
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import jax
from jax.experimental.compilation_cache import compilation_cache

from ...cache import cache_dir

CACHE_BYTES = 2**29  # Beyond this, JAX removes the programs that were used least recently.
# JAX looks at every file of the cache whenever it adds one. So a program that compiles faster than
# this is not kept, since thousands of them would cost more time than they save.
MIN_COMPILE_SECONDS = 0.05

_LOG = logging.getLogger(__name__)
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_compiles: list[str] = []


def _listen(event: str, duration_secs: float, **details: object) -> None:
    if event == _COMPILE_EVENT:
        _compiles.append(str(details.get("fun_name")))


jax.monitoring.register_event_duration_secs_listener(_listen)


@contextmanager
def compiles() -> Iterator[list[str]]:
    """Yields a list that, after the block, names each function that XLA compiled in it."""
    start = len(_compiles)
    names: list[str] = []
    yield names
    names += _compiles[start:]


def forget_compiles() -> None:
    """Clears JAX's in-memory caches, so that every function is compiled again."""
    # jaxlib 0.7.0 crashes if a jitted function dies while the caches are being cleared
    # (jax-ml/jax, issue 30517). So every object is held until that is over.
    held = gc.get_objects()
    jax.clear_caches()
    held.clear()


@contextmanager
def compile_caches(timed: bool) -> Iterator[None]:
    """Lets a trial use JAX's persistent cache or, if its time is scored, no cache at all."""
    if timed:
        forget_compiles()
    changes = {"jax_enable_compilation_cache": False} if timed else _persistent_cache()
    before = {name: getattr(jax.config, name) for name in changes}
    _configure(changes)
    try:
        yield
    finally:
        _configure(before)


def _persistent_cache() -> dict[str, object]:
    """Returns JAX's settings for our cache. A cache that the user has set up stays as it is."""
    if jax.config.jax_compilation_cache_dir or jax.process_count() > 1:
        return {}
    folder = cache_dir() / "compiled"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # JAX runs what it finds there.
    except OSError as error:
        _LOG.warning("Compiled programs can't be kept in %s: %s.", folder, error.strerror)
        return {}
    return {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": CACHE_BYTES,
        "jax_persistent_cache_min_compile_time_secs": MIN_COMPILE_SECONDS,
    }


def _configure(settings: Mapping[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    if settings:
        compilation_cache.reset_cache()  # JAX reads the settings only once.
