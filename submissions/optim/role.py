"""What a parameter is for, and how its axes make matrices."""

import dataclasses
import math
import typing
from typing import Literal, TypeAlias

from .trees import PyTree

Kind = Literal["hidden", "embedding", "head", "norm", "bias", "depthwise", "vector"]
Roles: TypeAlias = PyTree  # A `Role` for each leaf of the parameters.
Shape: TypeAlias = tuple[int, ...]

KINDS: tuple[Kind, ...] = typing.get_args(Kind)
MATRIX_KINDS = ("hidden", "embedding", "head", "depthwise")
STACK, IN, OUT = "sio"


def size_along(shape: Shape, axes: str, letter: str) -> int:
    return math.prod(size for size, axis in zip(shape, axes, strict=True) if axis == letter)


@dataclasses.dataclass(frozen=True)
class Role:
    """What one parameter is for.

    Attributes:
        kind: What it is for.
        shape: The parameter's.
        axes: A letter for each axis of a hidden, embedding, head or depthwise parameter: "s" if it
            stacks separate matrices, "i" if it is part of the fan-in, and "o" if of the fan-out.
        reason: How the role was found, in a few words.
    """

    kind: Kind
    shape: Shape
    axes: str = ""
    reason: str = dataclasses.field(default="", compare=False)

    @property
    def fold(self) -> tuple[int, int] | None:
        """The (fan-in, fan-out) of a hidden matrix, or of each one in a stack."""
        if self.kind != "hidden":
            return None
        return size_along(self.shape, self.axes, IN), size_along(self.shape, self.axes, OUT)

    @property
    def is_matrix(self) -> bool:
        """It is false for gains, biases and other vectors, whatever their rank."""
        return self.kind in MATRIX_KINDS


def parse_role(text: object) -> tuple[Kind, str]:
    """Reads "KIND" or "KIND:AXES". The axes are empty if they are not given."""
    name, _, axes = (part.strip().lower() for part in str(text).partition(":"))
    kind = next((kind for kind in KINDS if kind == name), None)
    if kind is None:
        raise ValueError(f"{text!r} is no role. The roles are {', '.join(KINDS)}")
    if axes and kind not in MATRIX_KINDS:
        raise ValueError(f"{text!r} gives axes, which only {', '.join(MATRIX_KINDS)} have")
    if axes and set(axes) - {STACK} != {IN, OUT}:
        raise ValueError(
            f"{text!r} needs one letter for each axis, with at least one i and one o: s for a "
            'stack, i for the fan-in and o for the fan-out, as in "hidden:sio"'
        )
    return kind, axes
