"""The two Kronecker factors of a stack of blocks, and their eigenbases."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from . import linalg
from .matrix_sharding import UNSHARDED, MatrixSharding

T = TypeVar("T")


class FactorPair(NamedTuple):
    """One array for the left Kronecker factor of a stack of blocks, and one for the right."""

    left: jax.Array
    right: jax.Array


def identities(shape: tuple[int, ...]) -> FactorPair:
    """Returns identity matrices for both sides of a stack of this shape."""
    count, rows, columns = shape
    return FactorPair(
        left=jnp.tile(jnp.eye(rows, dtype=jnp.float32), (count, 1, 1)),
        right=jnp.tile(jnp.eye(columns, dtype=jnp.float32), (count, 1, 1)),
    )


def grams(blocks: jax.Array) -> FactorPair:
    """Returns G Gᵀ and Gᵀ G for each block G."""
    return FactorPair(
        left=jnp.einsum("bik,bjk->bij", blocks, blocks),
        right=jnp.einsum("bki,bkj->bij", blocks, blocks),
    )


def to_eigenbasis(blocks: jax.Array, basis: FactorPair) -> jax.Array:
    """Returns Q_Lᵀ G Q_R for each block G."""
    return basis.left.mT @ blocks @ basis.right


def from_eigenbasis(blocks: jax.Array, basis: FactorPair) -> jax.Array:
    """Returns Q_L G Q_Rᵀ for each block G."""
    return basis.left @ blocks @ basis.right.mT


def updated_eigenbases(factors: T, bases: T, spread: MatrixSharding = UNSHARDED) -> T:
    """Returns the eigenbases after one step of subspace iteration. `jax.grad` sees constants.

    Each factor is expressed in its old eigenbasis. A block whose step fails keeps that basis.
    """

    def update(factor: jax.Array, old: jax.Array) -> jax.Array:
        new = linalg.subspace_step(factor, old)
        # A NaN anywhere reaches the last column, which the triangular solves compute last.
        return jnp.where(jnp.isfinite(new[:, -1:, -1:]), new, old)

    return spread.map(update, lax.stop_gradient(factors), lax.stop_gradient(bases))
