"""Stores an array's rows compactly and without loss, by rules that hold for any array."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

_LONG = 4096  # Bytes. Shorter rows are not worth handling one by one.
_NARROW = (np.dtype(np.uint8), np.dtype(np.int16))
_OVERHEAD = 400  # The bytes of a long row's Python objects.


class Row(NamedTuple):
    """A row is a run of its first entry, a middle, and a run of its last entry."""

    ends: np.ndarray
    start: int
    middle: np.ndarray


def _bits(values: np.ndarray) -> np.ndarray:
    """Unlike the values, their bits tell -0 from 0, and a NaN's equal themselves."""
    return values.view(f"u{values.itemsize}")


def _narrowed(values: np.ndarray) -> np.ndarray:
    """Returns a copy, as small whole numbers if they are those."""

    def exactly(part: np.ndarray, dtype: np.dtype) -> np.ndarray | None:
        with np.errstate(invalid="ignore"):
            narrow = part.astype(dtype)
        return narrow if np.array_equal(_bits(narrow.astype(part.dtype)), _bits(part)) else None

    sample = values.ravel()[:: max(values.size // 64, 1)]
    for dtype in _NARROW if values.dtype.kind in "fiu" else ():
        is_likely = dtype.itemsize < values.itemsize <= 8 and exactly(sample, dtype) is not None
        if is_likely and (narrow := exactly(values, dtype)) is not None:
            return narrow
    return values.copy()


def _trimmed(row: np.ndarray) -> Row:
    bits = _bits(row)
    end = (bits != bits[-1]).tobytes().rfind(1) + 1
    start = (bits[:end] != bits[0]).tobytes().find(1) % (end + 1)  # It is `end` if there is none.
    return Row(row[[0, -1]], start, _narrowed(row[start:end]))


Rows: TypeAlias = np.ndarray | list[Row]  # Short rows are a matrix, perhaps of a narrower type.


def packed(parts: Sequence[np.ndarray]) -> Rows:
    """Returns a copy of the rows of `parts`, which are an array's pieces along its first axis."""
    first, width = parts[0], math.prod(parts[0].shape[1:])
    flat = [np.ascontiguousarray(part).reshape(len(part), width) for part in parts]
    if width * first.itemsize >= _LONG and first.dtype.kind in "biufV" and first.itemsize <= 8:
        return [_trimmed(row) for row in itertools.chain(*flat)]
    return _narrowed(np.concatenate(flat))


def bytes_of(rows: Rows) -> int:
    arrays = [rows] if isinstance(rows, np.ndarray) else [row.middle for row in rows]
    return sum(array.nbytes + _OVERHEAD for array in arrays)


def on_host(rows: Sequence[Row], width: int) -> np.ndarray:
    out = np.empty((len(rows), width), rows[0].ends.dtype)
    for whole, (ends, start, middle) in zip(out, rows, strict=True):
        end = start + len(middle)
        whole[:start], whole[start:end], whole[end:] = ends[0], middle, ends[1]
    return out


def for_device(rows: Sequence[Row], width: int) -> tuple[np.ndarray, ...]:
    """Returns the arguments of `on_device`. Of a speech batch, they are a quarter of the bytes."""
    types = {row.middle.dtype for row in rows if row.middle.size}
    dtype = rows[0].ends.dtype if types - set(_NARROW) else np.result_type(np.uint8, *types)
    middles = np.zeros((len(rows), width if types else 1), dtype)
    spans = np.array([(row.start, row.start + len(row.middle)) for row in rows], np.int32)
    for whole, row, (start, end) in zip(middles, rows, spans, strict=True):
        whole[start:end] = row.middle
    return middles, spans, np.stack([row.ends for row in rows])


@functools.partial(jax.jit, static_argnums=(3, 4))
def on_device(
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
