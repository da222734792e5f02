"""Pads stacks of matrices, so that a mesh can split them without their shapes depending on it.

A state that was saved on one mesh can then be restored on any other.
"""

import math

from .matrix_sharding import MatrixSharding
from .role import Shape

SCALARS = 24  # A whole optimizer's state has no more counts and running means than these.


def tolerated(room: float) -> float:
    """A state under 4 MB may have twice its room, since finer cuts would cost it only steps."""
    return max(room, min(2 * room, 2**20))


def even_count(count: int) -> int:
    """Adds at most an eighth, for a multiple of the largest power of two that this allows."""
    return count + -count % 2 ** max(count.bit_length() - 4, 0)


def roomy(shape: Shape) -> Shape:
    """Returns a shape with an axis that eight devices divide, or four if the stack is tiny."""
    longest = max(shape)
    step = 8 if longest >= 32 else 4 if longest >= 8 else 1
    if any(size % step == 0 for size in shape):
        return shape
    at = shape.index(longest)
    return (*shape[:at], longest + -longest % step, *shape[at + 1 :])


def stored_size(count: int, rows: int, columns: int) -> int:
    """The numbers in two moments, two factors and two bases of so many blocks."""
    sides = (rows, columns), (rows, rows), (columns, columns)
    return 2 * sum(math.prod(roomy((count, *side))) for side in sides)


class EvenTiles(MatrixSharding):
    def padded_count(self, count: int) -> int:
        return even_count(count)
