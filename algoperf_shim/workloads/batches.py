"""Batches of examples that are held in memory: a split is a tree of equally long arrays."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from .. import hosts

Split = dict[str, Any]
Batch = dict[str, Any]


def size_of(split: Split) -> int:
    """Returns the number of examples in a split."""
    return len(jax.tree.leaves(split)[0])


def take(split: Split, index: np.ndarray | slice) -> Split:
    """Returns the examples of a split at these indices."""
    return jax.tree.map(lambda column: column[index], split)


def shuffled(split: Split) -> Split:
    """Returns a split in one fixed random order, for cutting splits from a sorted file."""
    return take(split, np.random.RandomState(0).permutation(size_of(split)))


def cut(examples: Split, train: int, validation: int, test: int | None = None) -> dict[str, Split]:
    """Cuts examples into three splits of these sizes. By default the test split is the rest."""
    held_out = take(examples, slice(train, None))
    return {
        "train": take(examples, slice(train)),
        "validation": take(held_out, slice(validation)),
        "test": take(held_out, slice(validation, test and validation + test)),
    }


class ShuffledQueue(Iterator[Batch]):
    """Yields endless batches, reshuffled each epoch, that depend on the seed and index alone.

    Each process reads only its own rows, unless `collate` is `packing` examples into shared arrays.
    """

    def __init__(
        self,
        split: Split,
        batch_size: int,
        seed: list[int],
        collate: Callable[[Split], Batch],
        packing: bool = False,
        augment: Callable[[Split, np.random.RandomState], Split] | None = None,
    ) -> None:
        self._packing, self._augment = packing, augment
        self._split, self._batch_size, self._seed, self._collate = split, batch_size, seed, collate
        self._size = size_of(split)
        self._position = 0
        self._epoch, self._order = -1, np.empty(0, int)

    def seek(self, batches: int) -> None:
        """Moves to the position after so many batches."""
        self._position = batches * self._batch_size

    def __next__(self) -> Batch:
        parts, end = [], self._position + self._batch_size
        while self._position < end:
            epoch, offset = divmod(self._position, self._size)
            if epoch != self._epoch:
                # Unlike NumPy's Generator, RandomState gives the same stream in every release.
                self._order = np.random.RandomState([*self._seed, epoch]).permutation(self._size)
                self._epoch = epoch
            parts.append(self._order[offset : offset + end - self._position])
            self._position += len(parts[-1])
        index = np.concatenate(parts)
        if self._packing:
            return self._collate(take(self._split, index))
        if self._augment is None:
            own = take(self._split, hosts.own_rows(index))
        else:  # It may mix examples, so each process augments them all.
            rng = np.random.RandomState([*self._seed, *divmod(end, 2**32)])
            whole = self._augment(take(self._split, index), rng)
            own = take(whole, hosts.own_rows(np.arange(len(index))))
        return hosts.from_own_rows(self._collate(own))


def in_order(split: Split, batch_size: int) -> Iterator[Split]:
    """Yields one pass of batches. The last is padded with examples of weight zero."""
    size = size_of(split)
    for start in range(0, size, batch_size):
        index = np.arange(start, start + batch_size)
        batch = take(split, index % size)
        weights = batch.get("weights", np.ones(batch_size, np.float32))
        real = (index < size).reshape(-1, *[1] * (weights.ndim - 1))
        yield {**batch, "weights": weights * real}
