"""Reads numbers as spreadsheets write them, where 12.076 may mean twelve or twelve thousand."""

import contextlib
import re
from collections.abc import Iterable

_OTHER = {".": ",", ",": "."}
_SPACES = re.compile(r"(?<=\d)[ \xa0\u202f'\u2019](?=\d{3}(?!\d))")  # They only ever group digits.
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+(?:[{mark}]\d*)?")
    for mark, other in _OTHER.items()
}


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that gives it one."""
    readings, cell = {}, _SPACES.sub("", cell).replace("\u2212", "-")
    for mark, other in _OTHER.items():
        if other not in cell or _GROUPED[mark].fullmatch(cell):
            try:
                readings[mark] = float(cell.replace(other, "").replace(mark, "."))
            except ValueError:
                continue
    return readings


def decimal_marks(cells: Iterable[str], counts: Iterable[str]) -> set[str]:
    """The marks that a file's cells prove. `counts` are those that must be whole numbers."""
    options = [list(_readings(cell)) for cell in cells]
    options += [[m for m, value in _readings(cell).items() if value % 1 == 0] for cell in counts]
    return {marks[0] for marks in options if len(marks) == 1}


def read_number(cell: str, marks: set[str]) -> float:
    """Unless the file proves just one mark, a cell that may group its digits is refused."""
    if marks == {"."}:
        with contextlib.suppress(ValueError):
            return float(cell)  # The usual case, which a large file needs to be quick.
    readings = _readings(cell)
    if not readings:
        raise ValueError(f"{cell[:40]!r} is not a plain number")
    if len(marks) == 1 and marks <= readings.keys():
        return readings[min(marks)]
    if any(_GROUPED[mark].fullmatch(cell) for mark in readings):
        raise ValueError(
            f"{cell[:40]!r} is ambiguous, since the file does not show whether its decimal mark "
            "is a point or a comma. Save it with one mark and without thousands separators"
        )
    return readings[min(readings)]
