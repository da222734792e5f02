"""The hook by which a training step decides where and when the matrix transformations work."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .trees import PyTree, Scalar, as_float

T = TypeVar("T")


class MatrixSharding:
    """Spreads costly work over devices and over steps.

    This base class leaves arrays where they are, and branches on the device for periodic work.
    """

    def shard(self, matrices: jax.Array) -> jax.Array:
        """Returns the same stack of matrices, dealt out to the devices."""
        return matrices

    def padded_count(self, count: int) -> int:
        """Returns the length of a stack that holds `count` matrices and can be dealt out evenly."""
        return count

    def replicate(self, tree: T) -> T:
        """Returns the same arrays, with a whole copy on each device."""
        return tree

    def shard_like_state(self, like_params: T) -> T:
        """Returns the same tree with each leaf cut among the devices, to share a sum over it."""
        return like_params

    def stack_and_shard(self, stack: Callable[[PyTree], T], matrices: PyTree) -> T:
        """Returns `stack(matrices)`, with each of its stacks dealt out to the devices.

        Each device stacks whole matrices and then keeps its part. Joining arrays that are split
        makes the compiler exchange them piece by piece, and so does cutting one up: `replicate` a
        stack before that.
        """
        return jax.tree.map(self.shard, self.replicate(stack(self.replicate(matrices))))

    def map(self, decompose: Callable[..., PyTree], stacks: PyTree, *more: PyTree) -> PyTree:
        """Like `jax.tree.map`, for a function that needs each square matrix whole on one device."""
        return jax.tree.map(decompose, stacks, *more)

    def when(self, due: jax.Array, work: Callable[[T], T], operand: T, idle_steps: Scalar) -> T:
        """Returns `work(operand)` if it is due, and else `operand`.

        `idle_steps` promises that the work is not due in that many updates after this one. A GPU
        has to send a branch's condition to the host, so a step that knows this can save the wait.
        """
        return lax.cond(due, work, lambda operand: operand, operand)


UNSHARDED = MatrixSharding()


def every(interval: Scalar, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns whether `count` is a multiple of `interval`, and how many later counts are not."""
    phase = as_float(count) % as_float(interval)
    return phase == 0, jnp.ceil(as_float(interval) - phase) - 1
