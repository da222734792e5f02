"""Cuts matrices into blocks and stacks those of one shape.

Each stack then takes one batched operation, so compile time follows the number of distinct shapes
and not the depth of the model.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .matrix_sharding import MAX_SCALARS, concatenate_stacks, relaxed_limit, stored_size
from .moments import matrix_leaves, safe_sqrt
from .role import Role, Shape
from .trees import Updates

# By the blocks' shape, as in "384x1024". Tall blocks are stored transposed, with the wide ones.
Stacks = dict[str, jax.Array]
BlockSize = int | Callable[[Shape], int]  # The longest side, perhaps by the matrix's shape.


class _Span(NamedTuple):
    """Equal blocks, side by side along one axis."""

    start: int
    blocks: int
    size: int

    @property
    def where(self) -> slice:
        return slice(self.start, self.start + self.blocks * self.size)


def _spans(shape: Shape, block_size: BlockSize | None) -> list[list[_Span]]:
    """Returns the spans of the rows and of the columns: the full blocks, then a smaller one."""
    limit = block_size(shape) if callable(block_size) else block_size or max(shape)
    by_axis = []
    for length in shape:
        full, rest = divmod(length, limit)
        spans = _Span(start=0, blocks=full, size=limit), _Span(full * limit, blocks=1, size=rest)
        by_axis.append([span for span in spans if span.blocks and span.size])
    return by_axis


def block_size_within(roles: Sequence[Role], state_factor: float) -> BlockSize:
    """Returns a block size of up to 1,024 that keeps the state within `state_factor` × weights.

    A block's Kronecker factors grow as the squares of its sides, so thin matrices are cut first.
    """
    sizes = [(role.fold, math.prod(role.shape)) for role in roles]
    # A parameter that is no hidden matrix has Adam's two moments.
    limit = sum((state_factor - (0 if shape else 2)) * size for shape, size in sizes) - MAX_SCALARS
    matrices = [(shape, size // math.prod(shape)) for shape, size in sizes if shape]

    def side(shape: Shape, longest: int, aspect_ratio: int) -> int:
        return min(longest, aspect_ratio * min(shape))

    candidates = itertools.product([1024 >> n for n in range(11)], [1024, 16, 8, 4, 2, 1])
    for attempt, (longest, aspect_ratio) in enumerate(candidates):
        block_size = functools.partial(side, longest=longest, aspect_ratio=aspect_ratio)
        counts: collections.Counter[Shape] = collections.Counter()
        for shape, copies in matrices:
            for rows, columns in itertools.product(*_spans(shape, block_size(shape))):
                block = tuple(sorted((rows.size, columns.size)))
                counts[block] += rows.blocks * columns.blocks * copies
        stored = sum(stored_size(count, block) for block, count in counts.items())
        if stored <= (relaxed_limit(limit) if attempt == 0 else limit):
            break
    return block_size


def _key(rows: _Span, columns: _Span) -> str:
    return "{}x{}".format(*sorted((rows.size, columns.size)))


def stack(matrices: Updates, block_size: BlockSize | None = None) -> Stacks:
    """Returns the matrices' blocks, stacked by shape. Without a size, a matrix is one block."""
    groups = collections.defaultdict(list)
    for matrix in matrix_leaves(matrices):
        for rows, columns in itertools.product(*_spans(matrix.shape, block_size)):
            grid = matrix[rows.where, columns.where]
            grid = grid.reshape(rows.blocks, rows.size, columns.blocks, columns.size)
            blocks = grid.swapaxes(1, 2).reshape(-1, rows.size, columns.size)
            groups[_key(rows, columns)].append(blocks.mT if rows.size > columns.size else blocks)
    return {key: concatenate_stacks(parts) for key, parts in groups.items()}


def unstack(stacks: Stacks, like: Updates, block_size: BlockSize | None = None) -> Updates:
    """Returns the matrices of which `stacks` is `stack(like, block_size)`."""
    used: collections.Counter[str] = collections.Counter()

    def region(rows: _Span, columns: _Span) -> jax.Array:
        key, count = _key(rows, columns), rows.blocks * columns.blocks
        blocks = stacks[key][used[key] : used[key] + count]
        used[key] += count
        blocks = blocks.mT if rows.size > columns.size else blocks
        grid = blocks.reshape(rows.blocks, columns.blocks, rows.size, columns.size).swapaxes(1, 2)
        return grid.reshape(rows.blocks * rows.size, -1)

    def matrix(leaf: jax.Array) -> jax.Array:
        rows, columns = _spans(leaf.shape, block_size)
        return jnp.block([[region(r, c) for c in columns] for r in rows]).astype(leaf.dtype)

    return jax.tree.map(matrix, like)


def block_norms(blocks: jax.Array) -> jax.Array:
    """Returns each block's Frobenius norm, in a shape that broadcasts against the blocks."""
    return safe_sqrt(jnp.sum(jnp.square(blocks), axis=(-2, -1), keepdims=True))
