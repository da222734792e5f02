"""What the results of all functions have in common."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..declaring import PathLike
from ..results.tables import write_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclasses.dataclass(frozen=True)
class Rows:
    rows: list[dict[str, Any]] = dataclasses.field(repr=False)

    def to_frame(self) -> "DataFrame":
        import pandas

        return pandas.DataFrame(self.rows)

    def to_csv(self, path: PathLike) -> None:
        header = list(dict.fromkeys(key for row in self.rows for key in row))
        (path := Path(path).expanduser()).parent.mkdir(parents=True, exist_ok=True)
        write_csv(path, header, (list(map(row.get, header)) for row in self.rows))


class Plot(NamedTuple):
    figure: "Figure"
    numbers: "DataFrame"  # What it plots.


def listed(given: PathLike | Sequence[PathLike]) -> list[str]:
    """One name or path counts as a list of one."""
    return [os.fspath(x) for x in ([given] if isinstance(given, str | os.PathLike) else given)]
