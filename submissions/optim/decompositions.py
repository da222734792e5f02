"""Inverse roots and eigenvectors of Kronecker factors, for Shampoo, SOAP and KL-SOAP.

Each function takes a tree of stacks, so that all of them can be sharded over the devices at once.
A block whose factor is zero or not finite, or whose decomposition fails, keeps its previous result.

`jax.grad` treats the results as constants. Eigenvectors have no derivative where eigenvalues
coincide, as they do in every factor that has seen only a few gradients.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from . import linalg
from .linalg import EXACT, RESOLUTION
from .matrix_sharding import UNSHARDED, MatrixSharding
from .trees import Scalar

T = TypeVar("T")


def inverse_roots(
    factors: T, power: Scalar, epsilon: Scalar, previous: T, spread: MatrixSharding = UNSHARDED
) -> T:
    """Returns `(factor + epsilon I) ** -power`, scaled so that its largest eigenvalue is 1."""
    power, epsilon = lax.stop_gradient((power, epsilon))

    def root(factor: jax.Array, old: jax.Array) -> jax.Array:
        unit, scale = _normalized(factor)
        values, vectors = linalg.eigh(unit)
        values = jnp.maximum(values, RESOLUTION * values[..., -1:])
        values += jnp.minimum(epsilon / scale[..., 0], 1e30)
        weights = (values[..., :1] / values) ** power
        found = jnp.matmul(vectors * weights[..., None, :], vectors.mT, precision=EXACT)
        return _or_previous(found, scale, old)[0]

    return spread.map(root, lax.stop_gradient(factors), lax.stop_gradient(previous))


def eigenvectors(factors: T, previous: T, spread: MatrixSharding = UNSHARDED) -> T:
    """Returns the eigenvectors as columns, from the largest eigenvalue down."""

    def vectors(factor: jax.Array, old: jax.Array) -> jax.Array:
        unit, scale = _normalized(factor)
        return _or_previous(linalg.eigh(unit)[1][..., ::-1], scale, old)[0]

    return spread.map(vectors, lax.stop_gradient(factors), lax.stop_gradient(previous))


def refined_eigenvectors(
    factors: T, previous: T, spread: MatrixSharding = UNSHARDED
) -> tuple[T, T]:
    """Takes one step of subspace iteration, after sorting the columns by their eigenvalues.

    Returns the new eigenvectors, and for each new column the index of the old one.
    """

    def refine(factor: jax.Array, old: jax.Array) -> tuple[jax.Array, jax.Array]:
        unit, scale = _normalized(factor)
        # The shift keeps the old columns where the factor is singular.
        image = jnp.matmul(unit, old, precision=EXACT) + RESOLUTION * old
        order = jnp.argsort(-jnp.sum(old * image, axis=-2))
        found = linalg.householder_q(jnp.take_along_axis(image, order[..., None, :], -1))
        kept, good = _or_previous(found, scale, old)
        return kept, jnp.where(good[..., 0], order, jnp.arange(factor.shape[-1])[None])

    pairs = spread.map(refine, lax.stop_gradient(factors), lax.stop_gradient(previous))
    return jax.tree.transpose(jax.tree.structure(factors), jax.tree.structure((0, 0)), pairs)


def _is_finite(matrices: jax.Array) -> jax.Array:
    return jnp.isfinite(matrices).all(axis=(-2, -1), keepdims=True)


def _normalized(factor: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the factors scaled to a largest entry of 1, and what each was divided by.

    One that can't be decomposed becomes the identity, and its divisor is NaN.
    """
    scale = jnp.max(jnp.abs(factor), axis=(-2, -1), keepdims=True)
    usable = _is_finite(factor) & (scale > 0)
    eye = jnp.eye(factor.shape[-1], dtype=factor.dtype)[None]
    return jnp.where(usable, factor / scale, eye), jnp.where(usable, scale, jnp.nan)


def _or_previous(
    result: jax.Array, scale: jax.Array, old: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns what to keep for each block, and whether that is the new result."""
    good = jnp.isfinite(scale) & _is_finite(result)
    return jnp.where(good, result, old), good
