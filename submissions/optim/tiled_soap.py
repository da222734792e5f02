"""A SOAP that compiles once for all of a model's shapes, and follows its bases closely."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import lax

from ._common import Scalar, Tree, ema, matrix_leaves, zeros_like
from .factors import Sides, grams, identities, into, out_of, turned_bases
from .qhadam import ScaleByQhadamState, scale_by_qhadam
from .spread import UNSPREAD, Spread
from .tiles import from_tiles, tile_shape, to_tiles

_EARLY_STEPS = 20  # The bases start as the identity, and turn at each of these.


class ScaleByTiledSoapState(NamedTuple):
    """The moments are kept in the bases."""

    moments: ScaleByQhadamState
    factors: Sides
    bases: Sides


def _turned(state: ScaleByTiledSoapState, spread: Spread = UNSPREAD) -> ScaleByTiledSoapState:
    bases = turned_bases(state.factors, state.bases, spread)
    turn = Sides(*(old.mT @ new for old, new in zip(state.bases, bases, strict=True)))
    # Variances follow the squares of the rotation, if the old coordinates were uncorrelated.
    nu = into(state.moments.nu, Sides(*map(jnp.square, turn)))
    moments = state.moments._replace(mu=into(state.moments.mu, turn), nu=nu)
    return state._replace(moments=moments, bases=bases)


def scale_by_tiled_soap(
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    gradient_share: Scalar = 0.25,
    *,
    factor_decay: Scalar = 0.97,
    tile_size: int = 512,
    basis_interval: Scalar = 10,
    spread: Spread = UNSPREAD,
) -> optax.GradientTransformation:
    """`scale_by_qhadam` in the eigenbasis of each tile, for leaves of rank 2; see `on_matrices`.

    Args:
        b1: With `b2`, `eps` and `gradient_share`, as in `scale_by_qhadam`.
        factor_decay: Decay of the averages of G Gᵀ and Gᵀ G.
        tile_size: The tiles cost no more than squares of this side would. Nor do they cost more
            than four squares that hold all the weights, which is what limits a small model's.
        basis_interval: Steps between turns of the bases.
        spread: Lays a stack of matrices out over devices, to share the work on it.
    """
    adam = scale_by_qhadam(b1, b2, eps, gradient_share)

    def init(params: Tree) -> ScaleByTiledSoapState:
        shapes = [matrix.shape for matrix in matrix_leaves(params)]
        side = min(tile_size, math.sqrt(sum(map(math.prod, shapes)) / 4))
        tiles = to_tiles(params, tile_shape(shapes, side))
        bases = identities(tiles)
        return ScaleByTiledSoapState(adam.init(tiles), zeros_like(bases), bases)  # type: ignore

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        tiles = spread(to_tiles(grads, state.moments.mu.shape[1:]))
        step: Tree = adam.update(into(tiles, state.bases), state.moments)
        direction, moments = spread(out_of(step[0], state.bases)), step[1]
        factors = ema(state.factors, grams(tiles), factor_decay)
        state = ScaleByTiledSoapState(moments, factors, state.bases)
        is_due = (moments.steps <= _EARLY_STEPS) | (moments.steps % basis_interval == 0)
        state = lax.cond(is_due, lambda state: _turned(state, spread), lambda state: state, state)
        return from_tiles(direction, grads), state

    return optax.GradientTransformation(init, update)
