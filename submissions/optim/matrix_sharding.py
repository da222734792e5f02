"""Lets a training step shard the work on stacks of matrices, and pads stacks so that it can."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .role import Shape
from .trees import PyTree, Scalar, as_float

T = TypeVar("T")

MAX_SCALARS = 24  # A bound on the counts and other scalars in a whole optimizer's state.


class MatrixSharding:
    """Decides on which devices, and in which steps, a matrix transformation does its work.

    It is the type of the `spread` arguments. This base class leaves arrays where they are, and
    branches on the device for periodic work.
    """

    def shard(self, matrices: jax.Array) -> jax.Array:
        """Returns the same stack of matrices, sharded over the devices."""
        return matrices

    def padded_count(self, count: int) -> int:
        """Returns the length of a stack that holds `count` matrices and shards evenly."""
        return count

    def replicate(self, tree: T) -> T:
        """Returns the same arrays, with a whole copy on each device."""
        return tree

    def shard_like_state(self, like_params: T) -> T:
        """Returns the same tree, sharded as the optimizer's state is."""
        return like_params

    def stack_and_shard(self, stack: Callable[[PyTree], T], matrices: PyTree) -> T:
        """Returns `stack(matrices)`, with each of its stacks sharded over the devices.

        Each device stacks whole matrices and then keeps its shard. Concatenating or slicing sharded
        arrays makes XLA exchange them piece by piece, so `replicate` a stack before slicing it.
        """
        return jax.tree.map(self.shard, self.replicate(stack(self.replicate(matrices))))

    def map(self, decompose: Callable[..., PyTree], stacks: PyTree, *more: PyTree) -> PyTree:
        """Maps a function that needs each square matrix whole on one device over a tree."""
        return jax.tree.map(decompose, stacks, *more)

    def when(self, due: jax.Array, work: Callable[[T], T], operand: T, idle_steps: Scalar) -> T:
        """Returns `work(operand)` if it is due, and else `operand`.

        `idle_steps` promises that the work is not due in that many updates after this one. A GPU
        has to send a branch's condition to the host, so a step that knows this can save the wait.
        """
        return lax.cond(due, work, lambda operand: operand, operand)


UNSHARDED = MatrixSharding()


def due_every(interval: Scalar, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns whether `count` is a multiple of `interval`, and how many later counts are not."""
    phase = as_float(count) % as_float(interval)
    return phase == 0, jnp.ceil(as_float(interval) - phase) - 1


def concatenate_stacks(stacks: Sequence[jax.Array]) -> jax.Array:
    """Concatenates in one round. `jnp.concatenate` takes two for many arrays, and copies twice."""
    dtype = jnp.result_type(*stacks)
    return lax.concatenate([jnp.asarray(part, dtype) for part in stacks], 0)


def shardable_count(count: int) -> int:
    """Rounds up, by at most an eighth, to a multiple of the largest possible power of two."""
    return count + -count % 2 ** max(count.bit_length() - 4, 0)


def padded_shape(shape: Shape) -> Shape:
    """Returns a shape with an axis that eight devices divide, or four if the stack is tiny.

    It does not depend on the mesh, so a state that was saved on one mesh fits any other.
    """
    longest = max(shape)
    step = 8 if longest >= 32 else 4 if longest >= 8 else 1
    if any(size % step == 0 for size in shape):
        return shape
    at = shape.index(longest)
    return (*shape[:at], longest + -longest % step, *shape[at + 1 :])


def stored_size(count: int, block: Shape) -> int:
    """Returns the number of floats in two moments, two factors and two eigenbases of blocks."""
    rows, columns = block
    sides = (rows, columns), (rows, rows), (columns, columns)
    return 2 * sum(math.prod(padded_shape((count, *side))) for side in sides)


def relaxed_limit(limit: float) -> float:
    """Doubles a limit on the state's size, up to 2²⁰ numbers, below which memory is no concern."""
    return max(limit, min(2 * limit, 2**20))
