"""Decompositions of stacks of square matrices, in forms that suit a GPU and can't hang a CPU."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

T = TypeVar("T")

EXACT = lax.Precision.HIGHEST  # A GPU's default, TF32, would round to about three digits.
# Below this fraction of the largest eigenvalue, float32 resolves only noise, of either sign.
RESOLUTION = 1e-6
# Raises a Gram matrix's diagonal above the rounding in its other entries, for sides into thousands.
_GRAM_SHIFT = 2e-5


def _on_each(function: Callable[..., T], *stacks: jax.Array) -> T:
    """Applies a function that calls LAPACK to each matrix: in turn on a CPU, at once elsewhere.

    Given a batch, some versions of jaxlib queue its parts on the thread pool and wait for them on
    a thread of that same pool. Two such calls at once can then wait for each other for ever. A
    single matrix never uses the pool, and `sequential_vmap` keeps it single under any `vmap`.
    """
    return lax.platform_dependent(
        *stacks, cpu=jax.vmap(sequential_vmap(function)), default=jax.vmap(function)
    )


def eigh(stack: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each matrix's eigenvalues in ascending order, and its eigenvectors as columns."""
    return _on_each(lambda matrix: tuple(jnp.linalg.eigh(matrix)), stack)


def householder_q(stack: jax.Array) -> jax.Array:
    """Returns the Q of each matrix's QR decomposition. A GPU takes these one at a time."""
    return _on_each(lambda matrix: jnp.linalg.qr(matrix)[0], stack)


def subspace_step(factors: jax.Array, bases: jax.Array) -> jax.Array:
    """Returns the Q of `basis @ factor`, up to its columns' signs, by kernels that a GPU batches.

    Each factor is given in its basis, so this is a step of subspace iteration. Multiplying by an
    upper triangular matrix on the right leaves Q as it is. So with C Cᵀ = factor, the product
    `basis @ C` has the same Q, and only the square root of the condition number: at most about a
    thousand. Two passes of shifted Cholesky QR (Fukaya et al. 2020, arXiv 1809.11085) make that
    orthonormal to the last bits of float32. Orthonormalising `basis @ factor` itself would need
    more than four passes at a side of 512.

    The result depends only on the directions of the old basis, so errors do not build up. A factor
    that is zero or not finite gives NaN.
    """
    return _on_each(_subspace_step, factors, bases)


def _subspace_step(factor: jax.Array, basis: jax.Array) -> jax.Array:
    diagonal = jnp.eye(len(factor), dtype=bool)

    def cholesky(matrix: jax.Array, shifted: jax.Array) -> jax.Array:
        return lax.linalg.cholesky(jnp.where(diagonal, shifted, matrix), symmetrize_input=False)

    def orthonormalize(number: jax.Array, columns: jax.Array) -> jax.Array:
        gram = jnp.einsum("ki,kj->ij", columns, columns, precision=EXACT)
        lower = cholesky(gram, gram * jnp.where(number == 0, 1 + _GRAM_SHIFT, 1))
        return lax.linalg.triangular_solve(lower, columns, lower=True, transpose_a=True)

    unit = factor / jnp.trace(factor)
    # The shift keeps a singular factor from failing, and keeps its null space's old columns.
    root = cholesky(unit, unit + RESOLUTION)
    return lax.fori_loop(0, 2, orthonormalize, jnp.matmul(basis, root, precision=EXACT))
