"""SOAP: Adam in the eigenbasis of Shampoo's factors."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from .blocks import BlockSize, Stacks, stack, unstack
from .decompositions import eigenvectors, refined_eigenvectors
from .dtypes import in_float32
from .factors import FactorPair, from_eigenbasis, grams, identities, to_eigenbasis
from .matrix_sharding import UNSHARDED, MatrixSharding, due_every
from .moments import adam_direction, ema, square, zeros_like
from .trees import Params, Scalar, Updates, zero_count


class ScaleBySoapState(NamedTuple):
    """Adam's moments, the Kronecker factors and their eigenbases, by the blocks' shape."""

    steps: jax.Array
    mu: Stacks  # Both moments are kept in the eigenbasis, which saves a rotation at each step.
    nu: Stacks
    factors: dict[str, FactorPair]
    bases: dict[str, FactorPair]


def _first_eigenbases(state: ScaleBySoapState, spread: MatrixSharding) -> ScaleBySoapState:
    return state._replace(bases=eigenvectors(state.factors, state.bases, spread))


def _refined_eigenbases(state: ScaleBySoapState, spread: MatrixSharding) -> ScaleBySoapState:
    bases, orders = refined_eigenvectors(state.factors, state.bases, spread)
    mu, nu = {}, {}
    for key, (rows, columns) in orders.items():
        mu[key] = to_eigenbasis(from_eigenbasis(state.mu[key], state.bases[key]), bases[key])
        # A second moment can't be rotated, so it is only permuted along with the columns.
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
    spread: MatrixSharding = UNSHARDED,
) -> optax.GradientTransformation:
    """Returns SOAP's direction (Vyas et al. 2024, arXiv 2409.11321); see `on_matrices`.

    For each block's gradient G:

        U   = Q_L Adam(Q_Lᵀ G Q_R) Q_Rᵀ
        L   ← EMA(G Gᵀ),  R ← EMA(Gᵀ G)
        Q_L ← qr(L Q_L),  Q_R ← qr(R Q_R),  once in `basis_interval` steps

    As in the paper's code, the first gradient only sets the eigenbases, and its update is zero.

    Args:
        b1: Decay of Adam's first moment.
        b2: Decay of its second.
        eps: Adam's epsilon.
        factor_decay: Decay of the averages of G Gᵀ and Gᵀ G; by default `b2`.
        block_size: A block's longest side. Larger matrices are cut into blocks.
        basis_interval: Steps between updates of the eigenbases.
        spread: Shards the work on the stacks of matrices over the devices.
    """

    def init(params: Params) -> ScaleBySoapState:
        stacks = stack(params, block_size)
        bases = {key: identities(blocks.shape) for key, blocks in stacks.items()}
        return ScaleBySoapState(
            steps=zero_count(),
            mu=zeros_like(stacks),
            nu=zeros_like(stacks),
            factors=zeros_like(bases),
            bases=bases,
        )

    def update(
        grads: Updates, state: ScaleBySoapState, params: Params | None = None
    ) -> tuple[Updates, ScaleBySoapState]:
        stacks = spread.stack_and_shard(functools.partial(stack, block_size=block_size), grads)
        updates = state.steps  # The first call is no update.
        rotated = jax.tree.map(
            lambda g, b: jnp.where(updates > 0, to_eigenbasis(g, b), 0), stacks, state.bases
        )
        mu = ema(state.mu, rotated, b1)
        nu = ema(state.nu, square(rotated), b2)
        direction = adam_direction(mu, nu, b1, b2, eps, jnp.maximum(updates, 1))
        direction = jax.tree.map(
            lambda d, b: spread.shard(from_eigenbasis(d, b)), direction, state.bases
        )

        new_grams = {key: grams(blocks) for key, blocks in stacks.items()}
        factors = ema(state.factors, new_grams, b2 if factor_decay is None else factor_decay)
        state = ScaleBySoapState(updates + 1, mu, nu, factors, state.bases)

        def update_eigenbases(state: ScaleBySoapState) -> ScaleBySoapState:
            first = functools.partial(_first_eigenbases, spread=spread)
            refined = functools.partial(_refined_eigenbases, spread=spread)
            return lax.cond(updates == 0, first, refined, state)

        due, idle_steps = due_every(basis_interval, updates)
        state = spread.when(due, update_eigenbases, state, idle_steps)
        return unstack(spread.replicate(direction), grads, block_size), state

    return in_float32(init, update, on_matrices=True)
