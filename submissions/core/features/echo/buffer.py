"""Keeps recent examples on the host, and draws batches from them."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from ...workload import Batch
from . import rows
from .rows import Rows

_CANDIDATES = 3  # For each example of a batch, so many are drawn, and the least used are taken.


class _Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    sharding: jax.sharding.Sharding | None


def _described(leaf: Any) -> _Leaf:
    if isinstance(leaf, jax.Array):
        return _Leaf(leaf.shape, leaf.dtype, leaf.sharding)
    return _Leaf(np.shape(leaf), np.asarray(leaf).dtype, None)


def _own_parts(leaf: Any) -> list[np.ndarray]:
    """Returns this process's part of a leaf, in pieces along the first axis."""
    shards = leaf.addressable_shards if isinstance(leaf, jax.Array) and leaf.ndim else []
    if not shards or shards[0].data.shape[1:] != leaf.shape[1:]:
        return [np.asarray(leaf)]
    by_start = {shard.index[0].start or 0: shard.data for shard in shards}
    return [np.asarray(by_start[start]) for start in sorted(by_start)]


class Buffer:
    """Holds batches of one form. Those without a common example axis count as one example each.

    Taking the very least used examples would repeat the newest batch at once, since the older ones
    have had their turns. Taking the least used of a few spreads an example's repeats over its stay.

    Attributes:
        nbytes: What it holds.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._batches: list[list[Rows]] = []  # The oldest is first.
        self._uses = np.zeros((0, 0), np.uint8)  # Its last rows are those of the batches.
        self._free = 0  # The rows of `_uses` before this one have been given out.
        self._form: tuple[Any, list[_Leaf]] | None = None

    def __len__(self) -> int:
        return len(self._batches)

    def add(self, batch: Batch, most: int) -> None:
        """Keeps it unless its shapes are odd, as an epoch's last batch's may be."""
        leaves, structure = jax.tree.flatten(batch)
        form = structure, [_described(leaf) for leaf in leaves]
        if form == (self._form or form):
            parts = [_own_parts(leaf) for leaf in leaves]
            if self._form is None:
                self._start(form, parts)
            whole = ([np.concatenate(p)[None] if p[0].ndim else p[0][None]] for p in parts)
            self._append([rows.packed(part) for part in (whole if self._is_whole else parts)])
        while len(self._batches) > most:
            self.nbytes -= sum(map(rows.bytes_of, self._batches.pop(0)))

    def _start(self, form: tuple[Any, list[_Leaf]], parts: list[list[np.ndarray]]) -> None:
        self._form = form
        self._shapes = [(sum(map(len, p)), *p[0].shape[1:]) if p[0].ndim else () for p in parts]
        sizes = {shape[:1] for shape in self._shapes}
        self._is_whole = len(sizes) > 1 or sizes == {()}
        self._uses = np.zeros((0, 1 if self._is_whole else self._shapes[0][0]), np.uint8)

    def _append(self, leaves: list[Rows]) -> None:
        if self._free == len(self._uses):
            live = self._uses[self._free - len(self) :]
            self._uses, self._free = np.pad(live, [(0, len(live) + 1), (0, 0)]), len(live)
        self._batches.append(leaves)
        self._free += 1
        self.nbytes += sum(map(rows.bytes_of, leaves))

    def draw(self, rng: np.random.Generator) -> Batch:
        """Returns a batch of distinct examples, laid out as the loader's are."""
        assert self._form is not None
        uses, size = self._uses[self._free - len(self) : self._free].ravel(), self._uses.shape[1]
        drawn = rng.choice(uses.size, min(_CANDIDATES * size, uses.size), replace=False)
        chosen = np.sort(drawn[np.argsort(uses[drawn], kind="stable")[:size]])
        uses[chosen] = np.minimum(uses[chosen], 254) + 1
        # In the order of their age, each device would get examples of one batch.
        (sources, numbers), order = np.divmod(chosen, size), rng.permutation(size)
        sources, starts = np.unique(sources, return_index=True)
        groups = list(zip(sources, np.split(numbers, starts[1:]), strict=True))
        leaves = []
        for index, (leaf, shape) in enumerate(zip(self._form[1], self._shapes, strict=True)):
            parts: list[tuple[Any, Any]] = [(self._batches[b][index], own) for b, own in groups]
            if isinstance(parts[0][0], np.ndarray):
                short = [np.take(part, own, 0).astype(leaf.dtype) for part, own in parts]
                leaves.append(_placed(np.concatenate(short)[order].reshape(shape), leaf.sharding))
            else:
                long: list[Any] = [part[number] for part, own in parts for number in own]
                leaves.append(self._joined([long[place] for place in order], shape, leaf))
        return jax.tree.unflatten(self._form[0], leaves)

    def _joined(self, long: list[rows.Row], shape: tuple[int, ...], leaf: _Leaf) -> Any:
        width, by_row = math.prod(shape) // len(long), leaf.sharding
        # Several processes' rows might narrow to different types, and they must run one program.
        if by_row is None or self._is_whole or not by_row.is_fully_addressable:
            return _placed(rows.on_host(long, width).reshape(shape), leaf.sharding)
        if isinstance(by_row, jax.NamedSharding):
            by_row = jax.NamedSharding(by_row.mesh, jax.P(*by_row.spec[:1]))
        compact = jax.device_put(rows.for_device(long, width), by_row)
        return rows.on_device(*compact, leaf.shape, leaf.sharding)


def _placed(own: np.ndarray, sharding: jax.sharding.Sharding | None) -> np.ndarray | jax.Array:
    if sharding is None:
        return own
    if sharding.is_fully_addressable:
        return jax.device_put(own, sharding)
    return jax.make_array_from_process_local_data(sharding, own)
