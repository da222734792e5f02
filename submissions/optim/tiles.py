"""Cuts all of a model's matrices into tiles of one shape, padding with zeros at their edges.

The work on them is then one batched operation, however many shapes the model has. `blocks` wastes
nothing on padding, but costs a compile for each shape.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from .blocks import join
from .trees import Updates, matrix_leaves

Shape = tuple[int, ...]


def _grid(shape: Shape, tile: Shape) -> tuple[int, int]:
    return math.ceil(shape[0] / tile[0]), math.ceil(shape[1] / tile[1])


def tile_count(shapes: Sequence[Shape], tile: Shape) -> int:
    return sum(math.prod(_grid(shape, tile)) for shape in shapes)


def tile_shape(shapes: Sequence[Shape], side: float) -> Shape:
    """The shape that gives the fewest tiles, for no more work than unpadded squares of `side`."""

    def work(tile: Shape) -> float:  # Of products and decompositions; side³ for a square.
        return tile_count(shapes, tile) * (sum(tile) / 2) ** 3

    def lengths(axis: int) -> list[int]:  # Those that cut some matrix into equal parts.
        whole = {shape[axis] for shape in shapes}
        return sorted({math.ceil(n / parts) for n in whole for parts in (1, 2, 4, 8, 16, 64, n)})

    budget = max(side, 1) * sum(map(math.prod, shapes))
    tiles = (tile for tile in itertools.product(lengths(0), lengths(1)) if work(tile) <= budget)
    return min(tiles, key=lambda tile: (tile_count(shapes, tile), work(tile)))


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
