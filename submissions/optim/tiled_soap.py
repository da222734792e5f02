"""SOAP on tiles of one shape, which is the direction of sprint's steps."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from .adam import ScaleByQhadamState, scale_by_qhadam
from .dtypes import transformation
from .factors import (
    Sides,
    grams,
    identities,
    into,
    out_of,
    turned_bases,
)
from .linalg import EXACT
from .matrix_sharding import UNSHARDED, MatrixSharding, every
from .moments import ema, matrix_leaves, zeros_like
from .tiles import from_tiles, tile_count, tile_for, to_tiles
from .trees import Params, Scalar, Updates

_EARLY_STEPS = 20  # The tiles' bases start as the identity, and turn at each of these steps.
_FLOOR, _CEILING = 0.01, 10  # Of a direction's variance, as a share of the tile's mean.


class ScaleByTiledSoapState(NamedTuple):
    """The moments and the factors are kept in the bases."""

    moments: ScaleByQhadamState
    factors: Sides
    bases: Sides


def _turned(spread: MatrixSharding, old: ScaleByTiledSoapState) -> ScaleByTiledSoapState:
    """Turns the bases one step towards the factors' eigenvectors, and all else with them."""
    moments, factors, bases = old
    new_bases = turned_bases(factors, bases, spread)
    exact = functools.partial(jnp.matmul, precision=EXACT)  # TF32 would leave a factor indefinite.
    turn = jax.tree.map(lambda old, new: spread.shard(exact(old.mT, new)), bases, new_bases)
    factors = jax.tree.map(lambda f, t: spread.shard(exact(t.mT, exact(f, t))), factors, turn)
    # Variances follow the squares of the rotation, if the old coordinates were uncorrelated.
    nu = into(moments.nu, Sides(*map(jnp.square, turn)))
    moments = moments._replace(mu=into(moments.mu, turn), nu=nu)
    return ScaleByTiledSoapState(moments, factors, new_bases)


def _variances(nu: jax.Array) -> Sides:
    """Of the gradient along each vector of the two bases, as shares of the tile's mean."""
    nu = jax.lax.stop_gradient(nu)  # Like the bases, they are constants to `jax.grad`.
    rows, columns = jnp.mean(nu, 2, keepdims=True), jnp.mean(nu, 1, keepdims=True)
    mean = jnp.maximum(jnp.mean(rows, 1, keepdims=True), jnp.finfo(nu.dtype).tiny)
    return Sides(rows / mean, columns / mean)


def _direction_scales(variances: jax.Array, power: Scalar) -> jax.Array:
    """Their mean square is 1 over the directions that have a gradient, which padding has not."""
    weights, is_seen = jnp.minimum(variances + _FLOOR, _CEILING) ** -power, variances > 0
    count = jnp.sum(is_seen, (1, 2), weights.dtype, keepdims=True)
    squares = jnp.sum(weights**2, (1, 2), keepdims=True, where=is_seen)
    return jnp.where(is_seen, weights * jnp.sqrt(count / jnp.maximum(squares, 1e-30)), 1)


def _whitened_grams(tiles: jax.Array, variances: Sides) -> Sides:
    """Both products read one array, whitened on both sides. Each then gets its own side back."""
    rows, columns = (jnp.sqrt(side + _FLOOR) for side in variances)
    left, right = grams(tiles / rows / columns)
    return Sides(left * rows * rows.mT, right * columns * columns.mT)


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
    """`scale_by_qhadam` in the eigenbasis of each tile, for leaves of rank 2; see `on_matrices`.

    All tiles have one shape, so this compiles once however many shapes a model has. The bases turn
    by matmuls and Cholesky factors, which a GPU batches, and the rest of the state turns with them.

    Args:
        b1: With `b2`, `eps` and `gradient_share`, as in `scale_by_qhadam`.
        factor_decay: Decay of the averages of G Gᵀ and Gᵀ G.
        tile_size: The tiles cost no more than squares of this side would. Nor do they cost more
            than four squares that hold all the weights, which is what limits a small model's.
        basis_interval: Steps between turns of the bases.
        whitened_factors: Each factor sees the gradient divided by its deviation along the other
            side's basis, as in KL-Shampoo (Lin et al. 2025, arXiv 2509.03378).
        flat_power: Shifts the step towards flat directions. Along each vector of a basis, it is
            divided by this power of the gradient's variance.
        room: The most numbers that the state may have. Tiles are smaller if that takes it.
        spread: Lays a stack of matrices out over devices, to share the work on it.
    """
    adam = scale_by_qhadam(b1, b2, eps, gradient_share)

    def init(params: Params) -> ScaleByTiledSoapState:
        shapes = [matrix.shape for matrix in matrix_leaves(params)]
        tile = tile_for(shapes, tile_size, room)
        shape = (spread.padded_count(tile_count(shapes, tile)), *tile)
        bases = identities(shape)
        moments = adam.init(jnp.zeros(shape, jnp.float32))
        return ScaleByTiledSoapState(moments, zeros_like(bases), bases)

    def update(
        grads: Updates, state: ScaleByTiledSoapState, params: Params | None = None
    ) -> tuple[Updates, ScaleByTiledSoapState]:
        tiles = spread.stack_and_shard(
            functools.partial(to_tiles, shape=state.moments.mu.shape), grads
        )
        tiles = into(tiles, state.bases)
        rotated, moments = adam.update(tiles, state.moments)
        variances = _variances(moments.nu)
        rows, columns = (_direction_scales(side, flat_power) for side in variances)
        direction = spread.shard(out_of(rotated * rows * columns, state.bases))
        seen = _whitened_grams(tiles, variances) if whitened_factors else grams(tiles)
        on_interval, idle_steps = every(basis_interval, moments.steps)
        state = spread.when(
            on_interval | (moments.steps <= _EARLY_STEPS),
            functools.partial(_turned, spread),
            ScaleByTiledSoapState(moments, ema(state.factors, seen, factor_decay), state.bases),
            jnp.where(moments.steps < _EARLY_STEPS, 0, idle_steps),
        )
        return from_tiles(spread.replicate(direction), grads), state

    return transformation(init, update, on_matrices=True)
