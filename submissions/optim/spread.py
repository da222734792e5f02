"""The hook by which the matrix transformations share their work between devices."""

from collections.abc import Callable

import jax

from ._common import Tree


class Spread:
    """Lays stacks of matrices out over devices. This one leaves them where they are."""

    def __call__(self, matrices: jax.Array) -> jax.Array:
        """The same stack, laid out for products."""
        return matrices

    def map(self, decompose: Callable[[jax.Array], Tree], stacks: Tree) -> Tree:
        """`jax.tree.map`, for a function that needs each square matrix whole on one device."""
        return jax.tree.map(decompose, stacks)


UNSPREAD = Spread()
