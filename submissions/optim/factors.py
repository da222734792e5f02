"""The two Kronecker factors of a stack of blocks, and their roots and eigenvectors.

The decompositions take a tree of stacks, so that devices can share them all. One
that fails, or whose input is not finite, gives the previous result for that block.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ._common import Scalar, Tree
from .spread import UNSPREAD, Spread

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


def _unit(factor: jax.Array) -> jax.Array:
    return _normalized(factor)[0]


def _is_good(result: jax.Array, factor: jax.Array) -> jax.Array:
    return _normalized(factor)[2] & _is_finite(result)


def _if_good(result: jax.Array, factor: jax.Array, previous: jax.Array) -> jax.Array:
    return jnp.where(_is_good(result, factor), result, previous)


def _image(factor: jax.Array, basis: jax.Array) -> jax.Array:
    # The shift gives directions that the factor has never seen a reason to stay where they are.
    return jnp.matmul(_unit(factor), basis, precision=_EXACT) + _RESOLUTION * basis


def _orthonormal(images: Tree, spread: Spread) -> Tree:
    return spread.map(lambda image: jnp.linalg.qr(image)[0], images)


def inverse_roots(
    factors: Tree, power: Scalar, epsilon: Scalar, previous: Tree, spread: Spread = UNSPREAD
) -> Tree:
    """`(factor + epsilon I) ** -power`, scaled so that its largest eigenvalue is 1."""

    def root(factor: jax.Array, previous: jax.Array, decomposed: Tree) -> jax.Array:
        (values, vectors), scale = decomposed, _normalized(factor)[1][..., 0]
        values = jnp.maximum(values, _RESOLUTION * values[..., -1:])
        values += jnp.minimum(epsilon / scale, 1e30)
        weights = (values[..., :1] / values) ** power
        found = jnp.matmul(vectors * weights[..., None, :], vectors.mT, precision=_EXACT)
        return _if_good(found, factor, previous)

    decomposed = spread.map(jnp.linalg.eigh, jax.tree.map(_unit, factors))
    return jax.tree.map(root, factors, previous, decomposed)


def eigenvectors(factors: Tree, previous: Tree, spread: Spread = UNSPREAD) -> Tree:
    """As columns, from the largest eigenvalue down."""
    units = jax.tree.map(_unit, factors)
    vectors = spread.map(lambda unit: jnp.linalg.eigh(unit)[1][..., ::-1], units)
    return jax.tree.map(_if_good, vectors, factors, previous)


def refined_eigenvectors(
    factors: Tree, previous: Tree, spread: Spread = UNSPREAD
) -> tuple[Tree, Tree]:
    """One step of subspace iteration. Also returns which old column each new one continues."""

    def kept_order(order: jax.Array, vectors: jax.Array, factor: jax.Array) -> jax.Array:
        return jnp.where(_is_good(vectors, factor)[..., 0], order, jnp.arange(factor.shape[-1]))

    images = jax.tree.map(_image, factors, previous)
    orders = jax.tree.map(lambda x, old: jnp.argsort(-jnp.sum(old * x, axis=-2)), images, previous)
    images = jax.tree.map(lambda x, o: jnp.take_along_axis(x, o[..., None, :], -1), images, orders)
    vectors = _orthonormal(images, spread)
    return (
        jax.tree.map(_if_good, vectors, factors, previous),
        jax.tree.map(kept_order, orders, vectors, factors),
    )


def turned_bases(factors: Tree, bases: Tree, spread: Spread = UNSPREAD) -> Tree:
    """One step of subspace iteration, with the columns left in their order."""
    vectors = _orthonormal(jax.tree.map(_image, factors, bases), spread)
    return jax.tree.map(_if_good, vectors, factors, bases)
