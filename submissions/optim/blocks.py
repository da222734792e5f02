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
from jax import lax

from .moments import matrix_leaves, safe_sqrt
from .padding import SCALARS, stored_size, tolerated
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
    """Returns those of the rows, and those of the columns."""
    limit = block_size(shape) if callable(block_size) else block_size or max(shape)
    cuts = (divmod(length, limit) for length in shape)
    pairs = ((_Span(0, full, limit), _Span(full * limit, 1, rest)) for full, rest in cuts)
    return [[span for span in pair if span.blocks and span.size] for pair in pairs]


def block_sides(roles: Sequence[Role], state_factor: float) -> BlockSize:
    """Blocks of 1,024, unless the state would then outgrow the weights by more than the factor.

    A block's factors are the squares of its sides, so the thinnest matrices are cut finer first.
    """
    folds = [(role.fold, math.prod(role.shape)) for role in roles]
    room = sum((state_factor - 2 * (not fold)) * size for fold, size in folds) - SCALARS

    def side(longest: int, aspect: int, shape: Shape) -> int:
        return min(longest, aspect * min(shape))

    candidates = itertools.product([1024 >> n for n in range(11)], [1024, 16, 8, 4, 2, 1])
    for finer, limits in enumerate(candidates):
        counts: collections.Counter[Shape] = collections.Counter()
        for fold, size in ((fold, size) for fold, size in folds if fold):
            for r, c in itertools.product(*_spans(fold, side(*limits, fold))):
                copies = size // math.prod(fold)
                counts[tuple(sorted((r.size, c.size)))] += r.blocks * c.blocks * copies
        stored = sum(stored_size(count, *block) for block, count in counts.items())
        if stored <= (room if finer else tolerated(room)):
            break
    return functools.partial(side, *limits)


def _key(rows: _Span, columns: _Span) -> str:
    return "{}x{}".format(*sorted((rows.size, columns.size)))


def stack(matrices: Updates, block_size: BlockSize | None = None) -> Stacks:
    """Without a `block_size`, each matrix is one block."""
    groups = collections.defaultdict(list)
    for matrix in matrix_leaves(matrices):
        for rows, columns in itertools.product(*_spans(matrix.shape, block_size)):
            grid = matrix[rows.where, columns.where].reshape(*rows[1:], *columns[1:])
            blocks = grid.swapaxes(1, 2).reshape(-1, rows.size, columns.size)
            groups[_key(rows, columns)].append(blocks.mT if rows.size > columns.size else blocks)
    return {key: join(parts) for key, parts in groups.items()}


def join(stacks: Sequence[jax.Array]) -> jax.Array:
    """Concatenates in one round. `jnp.concatenate` takes two for many arrays, and copies twice."""
    dtype = jnp.result_type(*stacks)
    return lax.concatenate([jnp.asarray(part, dtype) for part in stacks], 0)


def unstack(stacks: Stacks, like: Updates, block_size: BlockSize | None = None) -> Updates:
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
        rows, columns = _spans(leaf.shape, block_size)
        return jnp.block([[region(r, c) for c in columns] for r in rows]).astype(leaf.dtype)

    return jax.tree.map(matrix, like)


def block_norms(blocks: jax.Array) -> jax.Array:
    return safe_sqrt(jnp.sum(jnp.square(blocks), axis=(-2, -1), keepdims=True))
