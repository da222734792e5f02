"""The base class of the workloads that take options."""

import dataclasses
from pathlib import Path
from typing import Any, ClassVar

from ..base import SmallWorkload


@dataclasses.dataclass(frozen=True)
class Variant:
    """A variant holds the values of a workload's options."""

    width: int
    depth: int
    steps: int
    batch_size: int
    text: Path | None = None


class Resizable(SmallWorkload):
    """A workload whose model has the fields `width` and `depth`.

    Attributes:
        family: Shared by the workloads that differ only in their width and their batch size.
        width_multiple: Every width is a multiple of this, so that it divides among the heads.
        max_depth: The greatest depth, if the architecture has one.
    """

    model: Any
    family: str
    chosen_batch_size: int
    max_global_steps: int | None = None
    width_multiple: ClassVar[int] = 1
    max_depth: ClassVar[int | None] = None

    @property
    def width(self) -> int:
        """Returns the model's width."""
        return self.model.width

    @classmethod
    def defaults(cls) -> Variant:
        """Returns the values that the options have if none is given."""
        return Variant(
            width=cls.model.width,
            depth=cls.model.depth,
            steps=cls.step_hint,
            batch_size=cls.chosen_batch_size,
        )
