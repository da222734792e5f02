"""The two Kronecker factors of a stack of blocks, and their roots and eigenvectors.

A decomposition that fails, or whose input is not finite, gives the previous result for that block.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ._common import Scalar

# Below this share of the largest eigenvalue, float32 resolves only noise, of either sign.
_RESOLUTION = 1e-6
_EXACT = lax.Precision.HIGHEST  # A GPU's default would round to about three digits.


class Sides(NamedTuple):
    """A stack of square matrices for the blocks' rows, and one for their columns."""

    left: jax.Array
    right: jax.Array


def identities(blocks: jax.Array) -> Sides:
    return Sides(
        *(jnp.tile(jnp.eye(n, dtype=jnp.float32), (len(blocks), 1, 1)) for n in blocks.shape[1:])
    )


def grams(blocks: jax.Array) -> Sides:
    return Sides(
        jnp.einsum("bik,bjk->bij", blocks, blocks), jnp.einsum("bki,bkj->bij", blocks, blocks)
    )


def into(blocks: jax.Array, basis: Sides) -> jax.Array:
    return basis.left.mT @ blocks @ basis.right


def out_of(blocks: jax.Array, basis: Sides) -> jax.Array:
    return basis.left @ blocks @ basis.right.mT


def _is_finite(matrices: jax.Array) -> jax.Array:
    return jnp.isfinite(matrices).all(axis=(-2, -1), keepdims=True)


def _normalized(factor: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Entries of at most 1, what they were divided by, and whether they can be decomposed."""
    scale = jnp.max(jnp.abs(factor), axis=(-2, -1), keepdims=True)
    usable = _is_finite(factor) & (scale > 0)
    return jnp.where(usable, factor / scale, jnp.eye(factor.shape[-1])), scale, usable


def inverse_root(
    factor: jax.Array, power: Scalar, epsilon: Scalar, previous: jax.Array
) -> jax.Array:
    """`(factor + epsilon I) ** -power`, scaled so that its largest eigenvalue is 1."""
    unit, scale, usable = _normalized(factor)
    values, vectors = jnp.linalg.eigh(unit)
    values = jnp.maximum(values, _RESOLUTION * values[..., -1:]) + jnp.minimum(
        epsilon / scale[..., 0], 1e30
    )
    weights = (values[..., :1] / values) ** power
    root = jnp.matmul(vectors * weights[..., None, :], vectors.mT, precision=_EXACT)
    return jnp.where(usable & _is_finite(root), root, previous)


def eigenvectors(factor: jax.Array, previous: jax.Array) -> jax.Array:
    """As columns, from the largest eigenvalue down."""
    unit, _, usable = _normalized(factor)
    vectors = jnp.linalg.eigh(unit)[1][..., ::-1]
    return jnp.where(usable & _is_finite(vectors), vectors, previous)


def refined_eigenvectors(factor: jax.Array, previous: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One step of subspace iteration. Also returns which old column each new one continues."""
    unit, _, usable = _normalized(factor)
    # The shift gives directions that the factor has never seen a reason to stay where they are.
    image = jnp.matmul(unit, previous, precision=_EXACT) + _RESOLUTION * previous
    order = jnp.argsort(-jnp.sum(previous * image, axis=-2))
    vectors = jnp.linalg.qr(jnp.take_along_axis(image, order[..., None, :], axis=-1))[0]
    good = usable & _is_finite(vectors)
    unchanged = jnp.arange(factor.shape[-1])
    return jnp.where(good, vectors, previous), jnp.where(good[..., 0], order, unchanged)


def turned_basis(factor: jax.Array, basis: jax.Array) -> jax.Array:
    """One step of subspace iteration, for a factor that is kept in `basis`."""
    unit, _, usable = _normalized(factor)
    shifted = unit + _RESOLUTION * jnp.eye(factor.shape[-1])
    vectors = jnp.linalg.qr(jnp.matmul(basis, shifted, precision=_EXACT))[0]
    return jnp.where(usable & _is_finite(vectors), vectors, basis)
