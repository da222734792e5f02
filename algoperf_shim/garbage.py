"""Makes Python's garbage collector run less often, in the processes that we start."""

import gc


def collect_garbage_rarely() -> None:
    """Raises the collector's thresholds, since JAX makes many lasting objects for it to visit."""
    gc.set_threshold(100_000, 50, 100)
