"""Cuts all of a model's matrices into tiles of one shape, padding with zeros at their edges.

The work on them is then one batched operation, however many shapes the model has. `blocks` wastes
nothing on padding, but costs a compile for each shape.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .blocks import join
from .moments import matrix_leaves
from .padding import even_count, stored_size, tolerated
from .trees import Updates

Shape = tuple[int, ...]


def _grid(shape: Shape, tile: Shape) -> tuple[int, int]:
    return math.ceil(shape[0] / tile[0]), math.ceil(shape[1] / tile[1])


def tile_count(shapes: Sequence[Shape], tile: Shape) -> int:
    return sum(math.prod(_grid(shape, tile)) for shape in shapes)


def tile_for(shapes: Sequence[Shape], side: float, room: float = math.inf) -> Shape:
    """Like `tile_shape`, but for no more work than four squares that hold all the weights."""
    return tile_shape(shapes, min(side, math.sqrt(sum(map(math.prod, shapes)) / 4)), room)


def tile_shape(shapes: Sequence[Shape], side: float, room: float = math.inf) -> Shape:
    """The shape that gives the fewest tiles, for no more work than unpadded squares of `side`.

    The tiles' state has at most `room` numbers, or what is `tolerated` in their place.
    """
    distinct, copies = np.unique(shapes, axis=0, return_counts=True)
    budget = max(side, 1) * sum(map(math.prod, shapes))

    def lengths(axis: int) -> np.ndarray:  # Those that cut some matrix into equal parts.
        return np.union1d(-(-distinct[:, axis, None] // [1, 2, 4, 8, 16, 64]), [1])

    def ranked(rows: np.ndarray, columns: np.ndarray, room: float) -> Iterator[tuple[Shape, int]]:
        down, across = (np.ceil(distinct[:, n] / x[:, None]) for n, x in enumerate((rows, columns)))
        count, (r, c) = (down * copies) @ across.T, np.meshgrid(rows, columns, indexing="ij")
        work = count * ((r + c) / 2) ** 3  # Of products and decompositions; side³ for a square.
        fits = (work <= budget) & (2 * count * (r * c + r * r + c * c) <= room)
        r, c, count = r[fits], c[fits], count[fits]
        return (((int(r[n]), int(c[n])), int(count[n])) for n in np.lexsort((work[fits], count)))

    tile, count = next(ranked(lengths(0), lengths(1), math.inf))
    if stored_size(even_count(count), *tile) <= tolerated(room):
        return tile
    # Thin matrices fit only in tiles that are about square, whatever their long side is.
    both = np.union1d(lengths(0), lengths(1))
    fitting = (x for x, n in ranked(both, both, room) if stored_size(even_count(n), *x) <= room)
    return next(fitting, (1, 1))


def to_tiles(matrices: Updates, shape: Shape) -> jax.Array:
    """Returns a stack of this shape. Tiles of zeros fill what the matrices leave of it."""
    parts = [_cut(matrix, shape[1:]) for matrix in matrix_leaves(matrices)]
    return join([*parts, jnp.zeros((shape[0] - sum(map(len, parts)), *shape[1:]), jnp.float32)])


def from_tiles(tiles: jax.Array, like: Updates) -> Updates:
    """The inverse of `to_tiles(like, tiles.shape)`."""
    leaves, structure = jax.tree.flatten(like)
    ends = itertools.accumulate((tile_count([x.shape], tiles.shape[1:]) for x in leaves), initial=0)
    pairs = zip(leaves, itertools.pairwise(ends), strict=True)
    return jax.tree.unflatten(structure, [_joined(tiles[a:b], x.shape) for x, (a, b) in pairs])


@functools.partial(jax.jit, static_argnums=1)  # Matrices of one shape are then traced once.
def _cut(matrix: jax.Array, tile: Shape) -> jax.Array:
    rows, columns = _grid(matrix.shape, tile)
    padded = jnp.pad(matrix, [(0, -n % size) for n, size in zip(matrix.shape, tile, strict=True)])
    return padded.reshape(rows, tile[0], columns, tile[1]).swapaxes(1, 2).reshape(-1, *tile)


@functools.partial(jax.jit, static_argnums=1)
def _joined(tiles: jax.Array, shape: Shape) -> jax.Array:
    tile = tiles.shape[1:]
    rows, columns = _grid(shape, tile)
    padded = tiles.reshape(rows, columns, *tile).swapaxes(1, 2).reshape(rows * tile[0], -1)
    return padded[: shape[0], : shape[1]]
