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
    """A result holds a table, as a list of rows."""

    rows: list[dict[str, Any]] = dataclasses.field(repr=False)

    def to_frame(self) -> "DataFrame":
        """Returns the rows as a pandas DataFrame."""
        import pandas

        return pandas.DataFrame(self.rows)

    def to_csv(self, path: PathLike) -> None:
        """Writes the rows as a CSV file."""
        header = list(dict.fromkeys(key for row in self.rows for key in row))
        (path := Path(path).expanduser()).parent.mkdir(parents=True, exist_ok=True)
        write_csv(path, header, (list(map(row.get, header)) for row in self.rows))


class Plot(NamedTuple):
    """A plot holds a matplotlib figure and the numbers that it shows."""

    figure: "Figure"
    numbers: "DataFrame"  # What it plots.


def listed(given: PathLike | Sequence[PathLike]) -> list[str]:
    """Returns names or paths as a list of strings. A single one becomes a list of one."""
    return [os.fspath(x) for x in ([given] if isinstance(given, str | os.PathLike) else given)]
