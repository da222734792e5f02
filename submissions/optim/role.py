"""What a parameter is for, and how its axes make matrices."""

import dataclasses
import math
import re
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
    """Returns the product of the sizes of the axes that have this letter."""
    return math.prod(size for size, axis in zip(shape, axes, strict=True) if axis == letter)


@dataclasses.dataclass(frozen=True)
class Role:
    """What one parameter is for.

    Attributes:
        kind: One of `KINDS`.
        shape: The parameter's shape.
        axes: A letter for each axis of a hidden, embedding, head or depthwise parameter: "s" if it
            stacks separate matrices, "i" if it is part of the fan-in, and "o" if of the fan-out.
        reason: How the role was found, in a few words.
        parts: For each axis of a fused matrix, the number of equal parts that lie along it.
    """

    kind: Kind
    shape: Shape
    axes: str = ""
    reason: str = dataclasses.field(default="", compare=False)
    parts: Shape = ()

    @property
    def unfused(self) -> "Role":
        """The same parameter, reshaped so that its parts lie along stacking axes."""
        pairs: list[tuple[int, str]] = []
        for size, letter, count in zip(self.shape, self.axes, self.parts, strict=False):
            pairs += [(count, STACK)] * (count > 1) + [(size // count, letter)]
        shape, axes = tuple(size for size, _ in pairs), "".join(letter for _, letter in pairs)
        return Role(self.kind, shape, axes) if self.parts else self

    @property
    def fold(self) -> tuple[int, int] | None:
        """The (fan-in, fan-out) of a hidden matrix, or of each of its slices and parts."""
        if self.kind != "hidden":
            return None
        own = self.unfused
        return size_along(own.shape, own.axes, IN), size_along(own.shape, own.axes, OUT)

    @property
    def spelled(self) -> str:
        """The role as an override gives it, such as "hidden:io"."""
        counts = (str(count) * (count > 1) for count in self.parts or [1] * len(self.axes))
        return f"{self.kind}:{''.join(map(str.__add__, counts, self.axes))}".rstrip(":")

    @property
    def is_matrix(self) -> bool:
        """Whether it is a matrix. Gains, biases and other vectors are not, whatever their rank."""
        return self.kind in MATRIX_KINDS


def parse_role(text: object, shape: Shape = ()) -> Role:
    """Reads "KIND" or "KIND:AXES". Whether the axes fit the shape is for `fits` to say."""
    name, _, spelled = (part.strip().lower() for part in str(text).partition(":"))
    kind = next((kind for kind in KINDS if kind == name), None)
    if kind is None:
        raise ValueError(f"{text!r} is no role. The roles are {', '.join(KINDS)}")
    if spelled and kind not in MATRIX_KINDS:
        raise ValueError(f"{text!r} gives axes, which only {', '.join(MATRIX_KINDS)} have")
    found = re.findall(r"([1-9][0-9]*)?(.)", spelled)
    axes, parts = "".join(letter for _, letter in found), tuple(int(n or 1) for n, _ in found)
    if axes and set(axes) - {STACK} != {IN, OUT}:
        raise ValueError(
            f"{text!r} needs one letter for each axis, with at least one i and one o: s for a "
            'stack, i for the fan-in and o for the fan-out, as in "hidden:sio". A number before '
            'a letter cuts that axis into equal parts, as in "hidden:i3o"'
        )
    return Role(kind, shape, axes, "an override", parts if set(parts) - {1} else ())


def fits(role: Role) -> bool:
    """Returns whether the role has a letter for each axis, and parts that divide the axes."""
    divides = not any(size % count for size, count in zip(role.shape, role.parts, strict=False))
    return not role.is_matrix or (len(role.axes) == len(role.shape) and divides)
