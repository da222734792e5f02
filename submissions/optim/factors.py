"""The two Kronecker factors of a stack of blocks, and their roots and eigenvectors.

The functions that decompose take a tree of stacks, so that devices can share them all. A block
whose factor is zero or not finite, or whose decomposition fails, keeps its previous result.

`jax.grad` treats their results as constants. Eigenvectors have no derivative where eigenvalues
coincide, as they do in every factor that has seen only a few gradients.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from . import linalg
from .linalg import EXACT, RESOLUTION
from .matrix_sharding import UNSHARDED, MatrixSharding
from .trees import Scalar

T = TypeVar("T")


class Sides(NamedTuple):
    """A stack of square matrices for the blocks' rows, and one for their columns."""

    left: jax.Array
    right: jax.Array


def identities(shape: tuple[int, ...]) -> Sides:
    """Returns identity matrices for both sides of a stack of this shape."""
    return Sides(*(jnp.tile(jnp.eye(n, dtype=jnp.float32), (shape[0], 1, 1)) for n in shape[1:]))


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

    return spread.map(root, *lax.stop_gradient((factors, previous)))


def eigenvectors(factors: T, previous: T, spread: MatrixSharding = UNSHARDED) -> T:
    """Returns the eigenvectors as columns, from the largest eigenvalue down."""

    def vectors(factor: jax.Array, old: jax.Array) -> jax.Array:
        unit, scale = _normalized(factor)
        return _or_previous(linalg.eigh(unit)[1][..., ::-1], scale, old)[0]

    return spread.map(vectors, *lax.stop_gradient((factors, previous)))


def refined_eigenvectors(
    factors: T, previous: T, spread: MatrixSharding = UNSHARDED
) -> tuple[T, T]:
    """Takes one step of subspace iteration, after sorting the columns by their eigenvalues.

    It also returns which old column each new one continues.
    """

    def refine(factor: jax.Array, old: jax.Array) -> tuple[jax.Array, jax.Array]:
        unit, scale = _normalized(factor)
        # The shift gives directions that the factor has never seen a reason to stay where they are.
        image = jnp.matmul(unit, old, precision=EXACT) + RESOLUTION * old
        order = jnp.argsort(-jnp.sum(old * image, axis=-2))
        found = linalg.householder_q(jnp.take_along_axis(image, order[..., None, :], -1))
        kept, good = _or_previous(found, scale, old)
        return kept, jnp.where(good[..., 0], order, jnp.arange(factor.shape[-1])[None])

    pairs = spread.map(refine, *lax.stop_gradient((factors, previous)))
    return jax.tree.transpose(jax.tree.structure(factors), jax.tree.structure((0, 0)), pairs)


def turned_bases(factors: T, bases: T, spread: MatrixSharding = UNSHARDED) -> T:
    """Takes one step of subspace iteration, on factors that are given in their bases."""

    def turn(factor: jax.Array, old: jax.Array) -> jax.Array:
        new = linalg.subspace_step(factor, old)
        # A failure anywhere spreads to the last column, which each solve finds last.
        return jnp.where(jnp.isfinite(new[:, -1:, -1:]), new, old)

    return spread.map(turn, *lax.stop_gradient((factors, bases)))
