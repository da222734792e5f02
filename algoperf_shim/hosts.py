"""What the processes of a `jax.distributed` job share. With one process, each is a plain call."""

import pickle
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from submissions import sharding

from .errors import ShimError, ShownElsewhere

T = TypeVar("T")


def is_first() -> bool:
    """Returns whether this is the job's first process."""
    return jax.process_index() == 0


def _broadcast(data: bytes) -> bytes:
    """Returns the first process's bytes. All must pass the same length, a multiple of four."""
    words = multihost_utils.broadcast_one_to_all(np.frombuffer(data, np.int32))
    return np.asarray(words).tobytes()


def agree(*numbers: float) -> tuple[float, ...]:
    """Returns the first process's numbers on every process. It is cheap enough for each step."""
    if jax.process_count() == 1:
        return numbers
    return tuple(np.frombuffer(_broadcast(np.array(numbers, float).tobytes())).tolist())


def on_first(function: Callable[..., T], *arguments: object) -> T:
    """Calls `function` on the first process alone, and returns its result on all.

    If it raises `ShimError` or `OSError`, the other processes raise `ShownElsewhere`.

    Every use of the experiment's files goes through this, so the others need not see them.
    """
    if jax.process_count() == 1:
        return function(*arguments)
    data, error = b"", None
    if is_first():
        try:
            data = pickle.dumps(function(*arguments))
        except (ShimError, OSError) as caught:
            error = caught
    length, failed = agree(len(data), error is not None)
    if failed:
        raise error or ShownElsewhere()
    padded = 1 << max(int(length).bit_length(), 10)  # Each new length costs a compile.
    result: T = pickle.loads(_broadcast(data.ljust(padded)))
    return result


def gathered(tree: T) -> T:
    """Returns a tree with a whole copy of each leaf here. All processes must call it together."""

    def gather(leaf: object) -> object:
        if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable:
            return leaf
        return jax.device_put(leaf, sharding.replicated()).addressable_data(0)

    return jax.tree.map(gather, tree)


def own_rows(array: np.ndarray) -> np.ndarray:
    """Returns this process's equal part of an array's leading axis."""
    size = len(array) // jax.process_count()
    return array[jax.process_index() * size :][:size]


def from_own_rows(rows: T) -> T:
    """Returns the global batch, given this process's rows of it."""
    if jax.process_count() == 1:
        return rows
    layout = sharding.batch_sharded()
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(layout, x), rows)


def global_batch(batch: T) -> T:
    """Returns a batch sharded over all processes. A leaf that already is stays as it is."""

    def shard(leaf: object) -> object:
        is_global = isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
        return leaf if is_global else from_own_rows(own_rows(np.asarray(leaf)))

    return batch if jax.process_count() == 1 else jax.tree.map(shard, batch)
