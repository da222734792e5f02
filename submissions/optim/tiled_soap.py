"""SOAP on blocks of one shape, which is the direction of sprint's steps.

Padding with zeros gives all blocks that shape, so the work on them is one batched operation.
`blocks.py` wastes nothing on padding, but costs a compile for each shape.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .dtypes import in_float32
from .factors import (
    FactorPair,
    from_eigenbasis,
    grams,
    identities,
    to_eigenbasis,
    updated_eigenbases,
)
from .linalg import EXACT
from .matrix_sharding import (
    UNSHARDED,
    MatrixSharding,
    concatenate_stacks,
    due_every,
    relaxed_limit,
    shardable_count,
    stored_size,
)
from .moments import ema, matrix_leaves, zeros_like
from .qhadam import ScaleByQhadamState, scale_by_qhadam
from .role import Shape
from .trees import Params, Scalar, Updates

_EARLY_STEPS = 20  # The eigenbases start as the identity, and each of these steps updates them.
_VARIANCE_FLOOR, _VARIANCE_CEILING = 0.01, 10  # As multiples of the block's mean variance.


class ScaleByTiledSoapState(NamedTuple):
    """The eigenbases, and the moments and Kronecker factors as expressed in them."""

    moments: ScaleByQhadamState
    factors: FactorPair
    bases: FactorPair


def _update_eigenbases(
    state: ScaleByTiledSoapState, spread: MatrixSharding
) -> ScaleByTiledSoapState:
    """Takes a step of subspace iteration, and expresses the state in the new eigenbases."""
    bases = updated_eigenbases(state.factors, state.bases, spread)
    matmul = functools.partial(jnp.matmul, precision=EXACT)  # TF32 would leave a factor indefinite.
    rotation = jax.tree.map(lambda old, new: spread.shard(matmul(old.mT, new)), state.bases, bases)
    factors = jax.tree.map(
        lambda f, r: spread.shard(matmul(r.mT, matmul(f, r))), state.factors, rotation
    )
    # For uncorrelated coordinates, variances transform by the rotation's squared entries.
    nu = to_eigenbasis(state.moments.nu, jax.tree.map(jnp.square, rotation))
    mu = to_eigenbasis(state.moments.mu, rotation)
    return ScaleByTiledSoapState(
        moments=state.moments._replace(mu=mu, nu=nu), factors=factors, bases=bases
    )


def _variances(nu: jax.Array) -> FactorPair:
    """Returns the gradient's variance along each eigenvector, divided by the block's mean."""
    nu = jax.lax.stop_gradient(nu)  # Like the bases, they are constants to `jax.grad`.
    rows, columns = jnp.mean(nu, 2, keepdims=True), jnp.mean(nu, 1, keepdims=True)
    mean = jnp.maximum(jnp.mean(rows, 1, keepdims=True), jnp.finfo(nu.dtype).tiny)
    return FactorPair(rows / mean, columns / mean)


def _direction_scales(variances: jax.Array, power: Scalar) -> jax.Array:
    """Returns variance^-power, normalised to a mean square of 1. Padding does not count."""
    weights = jnp.minimum(variances + _VARIANCE_FLOOR, _VARIANCE_CEILING) ** -power
    has_gradient = variances > 0
    count = jnp.sum(has_gradient, (1, 2), weights.dtype, keepdims=True)
    squares = jnp.sum(weights**2, (1, 2), keepdims=True, where=has_gradient)
    return jnp.where(has_gradient, weights * jnp.sqrt(count / jnp.maximum(squares, 1e-30)), 1)


def _whitened_grams(blocks: jax.Array, variances: FactorPair) -> FactorPair:
    """Returns G R⁻¹ Gᵀ and Gᵀ L⁻¹ G, where the variances stand for diagonal L and R.

    Both products read one array that is whitened on both sides, and then undo one side.
    """
    rows, columns = (jnp.sqrt(side + _VARIANCE_FLOOR) for side in variances)
    left, right = grams(blocks / rows / columns)
    return FactorPair(left * rows * rows.mT, right * columns * columns.mT)


def scale_by_tiled_soap(
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    gradient_share: Scalar = 0.25,
    *,
    factor_decay: Scalar = 0.97,
    tile_size: int = 512,
    basis_interval: Scalar = 10,
    whitened_factors: bool = False,
    flat_power: Scalar = 0,
    room: float = math.inf,
    spread: MatrixSharding = UNSHARDED,
) -> optax.GradientTransformation:
    """Returns QHAdam's direction in the eigenbasis of each block; see `on_matrices`.

    It is a form of SOAP (Vyas et al. 2024, arXiv 2409.11321). For each block's gradient G:

        U   = Q_L (S_L QHAdam(Q_Lᵀ G Q_R) S_R) Q_Rᵀ
        S   = diag(variance along each eigenvector)^-flat_power, scaled to a mean square of 1
        L   ← EMA(G Gᵀ),  R ← EMA(Gᵀ G)
        Q_L ← qr(L Q_L),  Q_R ← qr(R Q_R),  in the first 20 steps and then once in an interval

    All blocks have one shape, so this compiles once however many shapes a model has. The QR step
    uses only matmuls and Cholesky factors, which a GPU batches.

    Args:
        b1: Decay of QHAdam's first moment.
        b2: Decay of its second.
        eps: QHAdam's epsilon.
        gradient_share: The newest gradient's weight beside the momentum.
        factor_decay: Decay of the Kronecker factors L and R.
        tile_size: The blocks cost no more than squares of this side would. Nor do they cost more
            than four squares that hold all the weights, which is what limits a small model's.
        basis_interval: Steps between updates of the eigenbases.
        whitened_factors: Whether L averages G R⁻¹ Gᵀ and R averages Gᵀ L⁻¹ G, as in KL-Shampoo
            (Lin et al. 2025, arXiv 2509.03378). The variances stand for the eigenvalues.
        flat_power: Above 0, it shifts the step towards directions of low variance.
        room: The most floats that the state may have. The blocks shrink to meet it.
        spread: Shards the work on the stacks of matrices over the devices.
    """
    adam = scale_by_qhadam(b1=b1, b2=b2, eps=eps, gradient_share=gradient_share)

    def init(params: Params) -> ScaleByTiledSoapState:
        shapes = [matrix.shape for matrix in matrix_leaves(params)]
        small_model_side = math.sqrt(sum(map(math.prod, shapes)) / 4)
        block = block_shape(shapes, side=min(tile_size, small_model_side), size_limit=room)
        shape = (spread.padded_count(block_count(shapes, block)), *block)
        bases = identities(shape)
        moments = adam.init(jnp.zeros(shape, jnp.float32))
        return ScaleByTiledSoapState(moments=moments, factors=zeros_like(bases), bases=bases)

    def update(
        grads: Updates, state: ScaleByTiledSoapState, params: Params | None = None
    ) -> tuple[Updates, ScaleByTiledSoapState]:
        blocks = spread.stack_and_shard(
            functools.partial(to_blocks, shape=state.moments.mu.shape), grads
        )
        blocks = to_eigenbasis(blocks, state.bases)
        rotated, moments = adam.update(blocks, state.moments)
        variances = _variances(moments.nu)
        rows, columns = (_direction_scales(side, flat_power) for side in variances)
        direction = spread.shard(from_eigenbasis(rotated * rows * columns, state.bases))
        new_grams = _whitened_grams(blocks, variances) if whitened_factors else grams(blocks)
        on_interval, idle_steps = due_every(basis_interval, moments.steps)
        state = spread.when(
            due=on_interval | (moments.steps <= _EARLY_STEPS),
            work=functools.partial(_update_eigenbases, spread=spread),
            operand=state._replace(
                moments=moments, factors=ema(state.factors, new_grams, factor_decay)
            ),
            idle_steps=jnp.where(moments.steps < _EARLY_STEPS, 0, idle_steps),
        )
        return from_blocks(spread.replicate(direction), grads), state

    return in_float32(init, update, on_matrices=True)


def block_shape(shapes: Sequence[Shape], side: float, size_limit: float = math.inf) -> Shape:
    """Returns the shape that gives the fewest blocks, for no more work than squares of `side`.

    The blocks' state has at most `size_limit` floats, or `relaxed_limit` of that.
    """
    distinct, copies = np.unique(shapes, axis=0, return_counts=True)
    work_limit = max(side, 1) * sum(map(math.prod, shapes))

    def candidate_sides(axis: int) -> np.ndarray:
        """Returns the lengths that cut some matrix into equal parts along this axis."""
        return np.union1d(-(-distinct[:, axis, None] // [1, 2, 4, 8, 16, 64]), [1])

    def ranked(rows: np.ndarray, columns: np.ndarray, limit: float) -> Iterator[tuple[Shape, int]]:
        """Yields each shape within the limits and its count of blocks, from the fewest up."""
        down = np.ceil(distinct[:, 0] / rows[:, None])
        across = np.ceil(distinct[:, 1] / columns[:, None])
        count = (down * copies) @ across.T
        r, c = np.meshgrid(rows, columns, indexing="ij")
        work = count * ((r + c) / 2) ** 3  # Of products and decompositions; side³ for a square.
        fits = (work <= work_limit) & (2 * count * (r * c + r * r + c * c) <= limit)
        r, c, count = r[fits], c[fits], count[fits]
        for index in np.lexsort((work[fits], count)):
            yield (int(r[index]), int(c[index])), int(count[index])

    block, count = next(ranked(candidate_sides(0), candidate_sides(1), math.inf))
    if stored_size(shardable_count(count), block) <= relaxed_limit(size_limit):
        return block
    # Thin matrices fit only in blocks that are about square, whatever their long side is.
    sides = np.union1d(candidate_sides(0), candidate_sides(1))
    for block, count in ranked(sides, sides, size_limit):
        if stored_size(shardable_count(count), block) <= size_limit:
            return block
    return 1, 1


def block_count(shapes: Sequence[Shape], block: Shape) -> int:
    """Returns how many blocks of this shape cover the matrices."""
    return sum(math.prod(_grid(shape, block)) for shape in shapes)


def _grid(shape: Shape, block: Shape) -> tuple[int, int]:
    return math.ceil(shape[0] / block[0]), math.ceil(shape[1] / block[1])


def to_blocks(matrices: Updates, shape: Shape) -> jax.Array:
    """Returns a stack of this shape. Blocks of zeros fill what the matrices leave of it."""
    parts = [_matrix_to_blocks(matrix, shape[1:]) for matrix in matrix_leaves(matrices)]
    return concatenate_stacks(
        [*parts, jnp.zeros((shape[0] - sum(map(len, parts)), *shape[1:]), jnp.float32)]
    )


def from_blocks(blocks: jax.Array, like: Updates) -> Updates:
    """Returns the matrices of which `blocks` is `to_blocks(like, blocks.shape)`."""
    leaves, structure = jax.tree.flatten(like)
    ends = itertools.accumulate(
        (block_count([x.shape], blocks.shape[1:]) for x in leaves), initial=0
    )
    pairs = zip(leaves, itertools.pairwise(ends), strict=True)
    return jax.tree.unflatten(
        structure, [_blocks_to_matrix(blocks[a:b], x.shape) for x, (a, b) in pairs]
    )


@functools.partial(jax.jit, static_argnums=1)  # Matrices of one shape are then traced once.
def _matrix_to_blocks(matrix: jax.Array, block: Shape) -> jax.Array:
    rows, columns = _grid(matrix.shape, block)
    padded = jnp.pad(matrix, [(0, -n % size) for n, size in zip(matrix.shape, block, strict=True)])
    return padded.reshape(rows, block[0], columns, block[1]).swapaxes(1, 2).reshape(-1, *block)


@functools.partial(jax.jit, static_argnums=1)
def _blocks_to_matrix(blocks: jax.Array, shape: Shape) -> jax.Array:
    block = blocks.shape[1:]
    rows, columns = _grid(shape, block)
    padded = blocks.reshape(rows, columns, *block).swapaxes(1, 2).reshape(rows * block[0], -1)
    return padded[: shape[0], : shape[1]]
