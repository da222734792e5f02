"""SOAP: Adam in the eigenbasis of Shampoo's factors."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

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
)
from .matrix_sharding import UNSHARDED, MatrixSharding, every
from .moments import adam_direction, ema, square, zeros_like
from .trees import Params, Scalar, Updates, zero_count


class ScaleBySoapState(NamedTuple):
    steps: jax.Array
    mu: Stacks  # Both moments are kept in the eigenbasis, which saves a rotation at each step.
    nu: Stacks
    factors: dict[str, Sides]
    bases: dict[str, Sides]


def _first_bases(state: ScaleBySoapState, spread: MatrixSharding) -> ScaleBySoapState:
    return state._replace(bases=eigenvectors(state.factors, state.bases, spread))


def _refined_bases(state: ScaleBySoapState, spread: MatrixSharding) -> ScaleBySoapState:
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
    spread: MatrixSharding = UNSHARDED,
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
        stacks = spread.stack_and_shard(functools.partial(stack, block_size=block_size), grads)
        updates = state.steps  # The first call is no update.
        rotated = jax.tree.map(
            lambda g, b: jnp.where(updates > 0, into(g, b), 0), stacks, state.bases
        )
        mu, nu = ema(state.mu, rotated, b1), ema(state.nu, square(rotated), b2)
        direction = adam_direction(mu, nu, b1, b2, eps, jnp.maximum(updates, 1))
        direction = jax.tree.map(lambda d, b: spread.shard(out_of(d, b)), direction, state.bases)

        seen = {key: grams(blocks) for key, blocks in stacks.items()}
        factors = ema(state.factors, seen, b2 if factor_decay is None else factor_decay)
        state = ScaleBySoapState(updates + 1, mu, nu, factors, state.bases)
        branches = [functools.partial(f, spread=spread) for f in (_first_bases, _refined_bases)]
        due, idle_steps = every(basis_interval, updates)
        state = spread.when(due, lambda s: lax.cond(updates == 0, *branches, s), state, idle_steps)
        return unstack(spread.replicate(direction), grads, block_size), state

    return transformation(init, update, on_matrices=True)
