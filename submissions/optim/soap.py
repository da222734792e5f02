"""SOAP and its tiled form: Adam in the eigenbasis of Shampoo's factors."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from .adam import ScaleByQhadamState, scale_by_qhadam
from .blocks import BlockSize, Stacks, stack, unstack
from .dtypes import transformation
from .factors import (
    Sides,
    eigenvectors,
    grams,
    identities,
    into,
    out_of,
    refined_eigenvectors,
    turned_bases,
)
from .spread import UNSPREAD, Spread, every
from .tiles import from_tiles, tile_count, tile_shape, to_tiles
from .trees import (
    Params,
    Scalar,
    Updates,
    adam_direction,
    ema,
    matrix_leaves,
    square,
    zero_count,
    zeros_like,
)

_EARLY_STEPS = 20  # The tiles' bases start as the identity, and turn at each of these steps.


class ScaleBySoapState(NamedTuple):
    steps: jax.Array
    mu: Stacks  # Both moments are kept in the eigenbasis, which saves a rotation at each step.
    nu: Stacks
    factors: dict[str, Sides]
    bases: dict[str, Sides]


def _first_bases(state: ScaleBySoapState, spread: Spread) -> ScaleBySoapState:
    return state._replace(bases=eigenvectors(state.factors, state.bases, spread))


def _refined_bases(state: ScaleBySoapState, spread: Spread) -> ScaleBySoapState:
    bases, orders = refined_eigenvectors(state.factors, state.bases, spread)
    mu, nu = {}, {}
    for key, (rows, columns) in orders.items():
        mu[key] = into(out_of(state.mu[key], state.bases[key]), bases[key])
        # A second moment can't be rotated, but it can follow its direction to a new rank.
        by_row = jnp.take_along_axis(state.nu[key], rows[:, :, None], axis=1)
        nu[key] = jnp.take_along_axis(by_row, columns[:, None, :], axis=2)
    return state._replace(mu=mu, nu=nu, bases=bases)


def scale_by_soap(
    b1: Scalar = 0.95,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    factor_decay: Scalar | None = None,
    block_size: BlockSize = 1024,
    basis_interval: Scalar = 10,
    spread: Spread = UNSPREAD,
) -> optax.GradientTransformation:
    """SOAP (Vyas et al. 2024, arXiv 2409.11321), for leaves of rank 2; see `on_matrices`.

    As in the paper's code, the first gradient only sets the bases, and its update is zero.

    Args:
        b1: Decay of Adam's first moment.
        b2: Decay of its second.
        eps: Adam's epsilon.
        factor_decay: Decay of the averages of G Gᵀ and Gᵀ G; by default `b2`.
        block_size: Longer sides are cut into pieces of this size and a remainder.
        basis_interval: Steps between refinements of the bases.
        spread: Lays a stack of matrices out over devices, to share the work on it.
    """

    def init(params: Params) -> ScaleBySoapState:
        stacks = stack(params, block_size)
        bases = {key: identities(blocks.shape) for key, blocks in stacks.items()}
        moments = zeros_like(stacks), zeros_like(stacks)
        return ScaleBySoapState(zero_count(), *moments, zeros_like(bases), bases)

    def update(
        grads: Updates, state: ScaleBySoapState, params: Params | None = None
    ) -> tuple[Updates, ScaleBySoapState]:
        stacks = spread.deal(functools.partial(stack, block_size=block_size), grads)
        updates = state.steps  # The first call is no update.
        rotated = jax.tree.map(
            lambda g, b: jnp.where(updates > 0, into(g, b), 0), stacks, state.bases
        )
        mu, nu = ema(state.mu, rotated, b1), ema(state.nu, square(rotated), b2)
        direction = adam_direction(mu, nu, b1, b2, eps, jnp.maximum(updates, 1))
        direction = jax.tree.map(lambda d, b: spread(out_of(d, b)), direction, state.bases)

        seen = {key: grams(blocks) for key, blocks in stacks.items()}
        factors = ema(state.factors, seen, b2 if factor_decay is None else factor_decay)
        state = ScaleBySoapState(updates + 1, mu, nu, factors, state.bases)
        branches = [functools.partial(f, spread=spread) for f in (_first_bases, _refined_bases)]
        due, idle_steps = every(basis_interval, updates)
        state = spread.when(due, lambda s: lax.cond(updates == 0, *branches, s), state, idle_steps)
        return unstack(spread.gather(direction), grads, block_size), state

    return transformation(init, update, on_matrices=True)


class ScaleByTiledSoapState(NamedTuple):
    """The moments are kept in the bases."""

    moments: ScaleByQhadamState
    factors: Sides
    bases: Sides


def _turned(
    factors: Sides, spread: Spread, old: tuple[ScaleByQhadamState, Sides]
) -> tuple[ScaleByQhadamState, Sides]:
    """Returns the moments and the bases after one turn towards the factors' eigenvectors."""
    moments, bases = old
    new_bases = turned_bases(factors, bases, spread)
    turn = Sides(*(spread(old.mT @ new) for old, new in zip(bases, new_bases, strict=True)))
    # Variances follow the squares of the rotation, if the old coordinates were uncorrelated.
    nu = into(moments.nu, Sides(*map(jnp.square, turn)))
    return moments._replace(mu=into(moments.mu, turn), nu=nu), new_bases


def scale_by_tiled_soap(
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    gradient_share: Scalar = 0.25,
    *,
    factor_decay: Scalar = 0.97,
    tile_size: int = 512,
    basis_interval: Scalar = 10,
    room: float = math.inf,
    spread: Spread = UNSPREAD,
) -> optax.GradientTransformation:
    """`scale_by_qhadam` in the eigenbasis of each tile, for leaves of rank 2; see `on_matrices`.

    All tiles have one shape, so this compiles once however many shapes a model has. The bases turn
    by matmuls and Cholesky factors, which a GPU batches, and both moments turn with them.

    Args:
        b1: With `b2`, `eps` and `gradient_share`, as in `scale_by_qhadam`.
        factor_decay: Decay of the averages of G Gᵀ and Gᵀ G.
        tile_size: The tiles cost no more than squares of this side would. Nor do they cost more
            than four squares that hold all the weights, which is what limits a small model's.
        basis_interval: Steps between turns of the bases.
        room: The most numbers that the state may have. Tiles are smaller if that takes it.
        spread: Lays a stack of matrices out over devices, to share the work on it.
    """
    adam = scale_by_qhadam(b1, b2, eps, gradient_share)

    def init(params: Params) -> ScaleByTiledSoapState:
        shapes = [matrix.shape for matrix in matrix_leaves(params)]
        side = min(tile_size, math.sqrt(sum(map(math.prod, shapes)) / 4))
        tile = tile_shape(shapes, side, room)
        shape = (spread.room_for(tile_count(shapes, tile)), *tile)
        bases = identities(shape)
        moments = adam.init(jnp.zeros(shape, jnp.float32))
        return ScaleByTiledSoapState(moments, zeros_like(bases), bases)

    def update(
        grads: Updates, state: ScaleByTiledSoapState, params: Params | None = None
    ) -> tuple[Updates, ScaleByTiledSoapState]:
        tiles = spread.deal(functools.partial(to_tiles, shape=state.moments.mu.shape), grads)
        rotated, moments = adam.update(into(tiles, state.bases), state.moments)
        direction = spread(out_of(rotated, state.bases))
        factors = ema(state.factors, grams(tiles), factor_decay)
        on_interval, idle_steps = every(basis_interval, moments.steps)
        moments, bases = spread.when(
            on_interval | (moments.steps <= _EARLY_STEPS),
            functools.partial(_turned, factors, spread),
            (moments, state.bases),
            jnp.where(moments.steps < _EARLY_STEPS, 0, idle_steps),
        )
        state = ScaleByTiledSoapState(moments, factors, bases)
        return from_tiles(spread.gather(direction), grads), state

    return transformation(init, update, on_matrices=True)
