"""Cuts matrices into blocks and stacks those of one shape.

Each stack then takes one batched operation, so compile time follows the number of distinct shapes
and not the depth of the model.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .trees import Updates, matrix_leaves

# By the blocks' shape, as in "384x1024". Tall blocks are stored transposed, with the wide ones.
Stacks = dict[str, jax.Array]


class _Span(NamedTuple):
    """Equal blocks, side by side along one axis."""

    start: int
    blocks: int
    size: int

    @property
    def where(self) -> slice:
        return slice(self.start, self.start + self.blocks * self.size)


def _spans(length: int, limit: int | None) -> list[_Span]:
    limit = limit or length
    full, remainder = divmod(length, limit)
    spans = _Span(0, full, limit), _Span(full * limit, 1, remainder)
    return [span for span in spans if span.blocks and span.size]


def _key(rows: _Span, columns: _Span) -> str:
    return "{}x{}".format(*sorted((rows.size, columns.size)))


def stack(matrices: Updates, block_size: int | None = None) -> Stacks:
    """Without a `block_size`, each matrix is one block."""
    groups = collections.defaultdict(list)
    for matrix in matrix_leaves(matrices):
        for rows in _spans(matrix.shape[0], block_size):
            for columns in _spans(matrix.shape[1], block_size):
                grid = matrix[rows.where, columns.where].reshape(*rows[1:], *columns[1:])
                blocks = grid.swapaxes(1, 2).reshape(-1, rows.size, columns.size)
                groups[_key(rows, columns)].append(
                    blocks.mT if rows.size > columns.size else blocks
                )
    return {key: join(parts) for key, parts in groups.items()}


def join(stacks: Sequence[jax.Array]) -> jax.Array:
    """Concatenates in one round. `jnp.concatenate` takes two for many arrays, and copies twice."""
    dtype = jnp.result_type(*stacks)
    return lax.concatenate([jnp.asarray(part, dtype) for part in stacks], 0)


def unstack(stacks: Stacks, like: Updates, block_size: int | None = None) -> Updates:
    """The inverse of `stack(like, block_size)`."""
    used: collections.Counter[str] = collections.Counter()

    def region(rows: _Span, columns: _Span) -> jax.Array:
        key, count = _key(rows, columns), rows.blocks * columns.blocks
        blocks = stacks[key][used[key] : used[key] + count]
        used[key] += count
        blocks = blocks.mT if rows.size > columns.size else blocks
        grid = blocks.reshape(rows.blocks, columns.blocks, rows.size, columns.size).swapaxes(1, 2)
        return grid.reshape(rows.blocks * rows.size, -1)

    def matrix(leaf: jax.Array) -> jax.Array:
        rows, columns = (_spans(length, block_size) for length in leaf.shape)
        return jnp.block([[region(r, c) for c in columns] for r in rows]).astype(leaf.dtype)

    return jax.tree.map(matrix, like)


def block_norms(blocks: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(jnp.square(blocks), axis=(-2, -1), keepdims=True))
