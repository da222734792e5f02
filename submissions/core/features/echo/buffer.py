"""Keeps recent examples on the host, compressed without loss, and draws batches from them."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ...workload import Batch

_CANDIDATES = 3  # For each example of a batch, so many are drawn, and the least used are taken.
_LONG_ROW_BYTES = 4096  # Shorter rows are not worth compressing one by one.
_NARROW_DTYPES = (np.dtype(np.uint8), np.dtype(np.int16))
_ROW_OVERHEAD_BYTES = 400  # Of a long row's Python objects.


class _Row(NamedTuple):
    """A long row without its padding: a run of its first entry, a middle, a run of its last."""

    ends: np.ndarray
    start: int
    middle: np.ndarray


_Rows: TypeAlias = np.ndarray | list[_Row]  # Short rows are a matrix, perhaps of a narrower dtype.


class _Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    sharding: jax.sharding.Sharding | None


def _describe(leaf: Any) -> _Leaf:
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
    """Holds batches of one layout. A batch without a common example axis counts as one example.

    It draws a few random candidates for each place in a batch, and takes the least used. Taking the
    least used of the whole buffer would always echo the newest batch at once.

    Attributes:
        nbytes: The memory that it takes.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._batches: list[list[_Rows]] = []  # The oldest is first.
        self._uses = np.zeros((0, 0), np.uint8)  # How often each example was drawn; a row a batch.
        self._free = 0  # The first unused row of `_uses`. The batches' rows end just before it.
        self._layout: tuple[Any, list[_Leaf]] | None = None

    def __len__(self) -> int:
        return len(self._batches)

    def add(self, batch: Batch, capacity: int) -> None:
        """Stores the batch if it has the first one's shapes, and drops the oldest over capacity."""
        leaves, structure = jax.tree.flatten(batch)
        layout = structure, [_describe(leaf) for leaf in leaves]
        if layout == (self._layout or layout):
            parts = [_own_parts(leaf) for leaf in leaves]
            if self._layout is None:
                self._start(layout, parts)
            whole = ([np.concatenate(p)[None] if p[0].ndim else p[0][None]] for p in parts)
            self._append([_compress(part) for part in (whole if self._is_one_example else parts)])
        while len(self._batches) > capacity:
            self.nbytes -= sum(map(_bytes_of, self._batches.pop(0)))

    def _start(self, layout: tuple[Any, list[_Leaf]], parts: list[list[np.ndarray]]) -> None:
        self._layout = layout
        self._shapes = [(sum(map(len, p)), *p[0].shape[1:]) if p[0].ndim else () for p in parts]
        sizes = {shape[:1] for shape in self._shapes}
        self._is_one_example = len(sizes) > 1 or sizes == {()}
        self._uses = np.zeros((0, 1 if self._is_one_example else self._shapes[0][0]), np.uint8)

    def _append(self, leaves: list[_Rows]) -> None:
        if self._free == len(self._uses):
            live = self._uses[self._free - len(self) :]
            self._uses, self._free = np.pad(live, [(0, len(live) + 1), (0, 0)]), len(live)
        self._batches.append(leaves)
        self._free += 1
        self.nbytes += sum(map(_bytes_of, leaves))

    def draw(self, rng: np.random.Generator) -> Batch:
        """Returns a batch of distinct examples, laid out as the loader's are."""
        assert self._layout is not None
        uses = self._uses[self._free - len(self) : self._free].ravel()
        size = self._uses.shape[1]
        drawn = rng.choice(uses.size, min(_CANDIDATES * size, uses.size), replace=False)
        chosen = np.sort(drawn[np.argsort(uses[drawn], kind="stable")[:size]])
        uses[chosen] = np.minimum(uses[chosen], 254) + 1
        # Shuffle them: in the order of their age, each device would get examples of one batch.
        order = rng.permutation(size)
        sources, numbers = np.divmod(chosen, size)
        sources, starts = np.unique(sources, return_index=True)
        groups = list(zip(sources, np.split(numbers, starts[1:]), strict=True))
        leaves = []
        for index, (leaf, shape) in enumerate(zip(self._layout[1], self._shapes, strict=True)):
            parts: list[tuple[Any, Any]] = [(self._batches[b][index], own) for b, own in groups]
            if isinstance(parts[0][0], np.ndarray):
                short = [np.take(part, own, 0).astype(leaf.dtype) for part, own in parts]
                leaves.append(_placed(np.concatenate(short)[order].reshape(shape), leaf.sharding))
            else:
                long: list[Any] = [part[number] for part, own in parts for number in own]
                leaves.append(self._assemble([long[place] for place in order], shape, leaf))
        return jax.tree.unflatten(self._layout[0], leaves)

    def _assemble(self, long: list[_Row], shape: tuple[int, ...], leaf: _Leaf) -> Any:
        width, by_row = math.prod(shape) // len(long), leaf.sharding
        # Several processes' rows might narrow to different types, and they must run one program.
        if by_row is None or self._is_one_example or not by_row.is_fully_addressable:
            return _placed(_decompress_on_host(long, width).reshape(shape), leaf.sharding)
        if isinstance(by_row, jax.NamedSharding):
            by_row = jax.NamedSharding(by_row.mesh, jax.P(*by_row.spec[:1]))
        middles, spans, ends = jax.device_put(_arrays_for_device(long, width), by_row)
        return _decompress_on_device(middles, spans, ends, leaf.shape, leaf.sharding)


def _placed(own: np.ndarray, sharding: jax.sharding.Sharding | None) -> np.ndarray | jax.Array:
    if sharding is None:
        return own
    if sharding.is_fully_addressable:
        return jax.device_put(own, sharding)
    return jax.make_array_from_process_local_data(sharding, own)


def _compress(parts: Sequence[np.ndarray]) -> _Rows:
    """Returns a copy of the rows of `parts`, which are an array's pieces along its first axis."""
    first, width = parts[0], math.prod(parts[0].shape[1:])
    flat = [np.ascontiguousarray(part).reshape(len(part), width) for part in parts]
    if (
        width * first.itemsize >= _LONG_ROW_BYTES
        and first.dtype.kind in "biufV"
        and first.itemsize <= 8
    ):
        return [_trimmed(row) for row in itertools.chain(*flat)]
    return _narrowed(np.concatenate(flat))


def _bytes_of(rows: _Rows) -> int:
    arrays = [rows] if isinstance(rows, np.ndarray) else [row.middle for row in rows]
    return sum(array.nbytes + _ROW_OVERHEAD_BYTES for array in arrays)


def _decompress_on_host(rows: Sequence[_Row], width: int) -> np.ndarray:
    out = np.empty((len(rows), width), rows[0].ends.dtype)
    for whole, (ends, start, middle) in zip(out, rows, strict=True):
        end = start + len(middle)
        whole[:start], whole[start:end], whole[end:] = ends[0], middle, ends[1]
    return out


def _arrays_for_device(rows: Sequence[_Row], width: int) -> tuple[np.ndarray, ...]:
    """Returns the arrays for `_decompress_on_device`: a quarter of a speech batch's bytes."""
    types = {row.middle.dtype for row in rows if row.middle.size}
    dtype = rows[0].ends.dtype if types - set(_NARROW_DTYPES) else np.result_type(np.uint8, *types)
    middles = np.zeros((len(rows), width if types else 1), dtype)
    spans = np.array([(row.start, row.start + len(row.middle)) for row in rows], np.int32)
    for whole, row, (start, end) in zip(middles, rows, spans, strict=True):
        whole[start:end] = row.middle
    return middles, spans, np.stack([row.ends for row in rows])


@functools.partial(jax.jit, static_argnums=(3, 4))
def _decompress_on_device(
    middles: jax.Array,
    spans: jax.Array,
    ends: jax.Array,
    shape: tuple[int, ...],
    sharding: jax.sharding.Sharding,
) -> jax.Array:
    index = jnp.arange(math.prod(shape[1:]), dtype=jnp.int32)[None]
    rest = jnp.where(index < spans[:, 1:], middles.astype(ends.dtype), ends[:, 1:])
    whole = jnp.where(index < spans[:, :1], ends[:, :1], rest).reshape(shape)
    return jax.lax.with_sharding_constraint(whole, sharding)


def _trimmed(row: np.ndarray) -> _Row:
    bits = _bits(row)
    end = (bits != bits[-1]).tobytes().rfind(1) + 1
    start = (bits[:end] != bits[0]).tobytes().find(1) % (end + 1)  # It is `end` if there is none.
    return _Row(row[[0, -1]], start, _narrowed(row[start:end]))


def _narrowed(values: np.ndarray) -> np.ndarray:
    """Returns a copy, as uint8 or int16 if that loses nothing."""

    def exactly(part: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
        with np.errstate(invalid="ignore"):
            narrow = part.astype(dtype)
        return narrow if np.array_equal(_bits(narrow.astype(part.dtype)), _bits(part)) else None

    sample = values.ravel()[:: max(values.size // 64, 1)]
    for dtype in _NARROW_DTYPES if values.dtype.kind in "fiu" else ():
        is_likely = dtype.itemsize < values.itemsize <= 8 and exactly(sample, dtype) is not None
        if is_likely and (narrow := exactly(values, dtype)) is not None:
            return narrow
    return values.copy()


def _bits(values: np.ndarray) -> np.ndarray:
    """Returns the values' bits, by which -0 differs from 0 and a NaN equals itself."""
    return values.view(f"u{values.itemsize}")
