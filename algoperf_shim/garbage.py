"""Sets the pace of Python's garbage collector, in the processes that are our own."""

import gc


def collect_garbage_rarely() -> None:
    """Importing and tracing make many objects that stay, and each collection visits them all."""
    gc.set_threshold(100_000, 50, 100)
