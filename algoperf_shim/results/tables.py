"""Reads a CSV log, even one that a crash cut off or a spreadsheet saved again; and writes CSV."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ..files import atomic_write

Note = Callable[[str], None]

STEP = "global_step"
_DELIMITERS = ",;\t|"
_BLANKS = ("", "na", "n/a", "#n/a", "null", "none", "-")
_WHOLE_NUMBER = re.compile(r"-?\d*[.,]\d{6,}")  # So long that losing more digits changes nothing.


def read_columns(path: Path, wanted: Sequence[str], note: Note) -> dict[str, list[float]]:
    """Those of the wanted columns that the file has, with NaN for a blank.

    A row that can't be trusted is left out, and `note` is told.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        note(f"can't be read ({error.strerror})")
        return {}
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\0", "")
    lines = io.StringIO(text, newline=None).readlines()
    start = next((i for i, line in enumerate(lines) if _names_the_steps(line)), None)
    if start is None:
        note(f"has no {STEP} column" if text.strip() else "is empty")
        return {}
    delimiter = max(_DELIMITERS, key=lines[start].count)
    rows = [_cells(line, delimiter) for line in lines[start:]]
    header = [name.lower() for name in rows[0]]
    if repeated := [name for name in wanted if header.count(name.lower()) > 1]:
        note(f"has two columns named {repeated[0]}")
        return {}
    places = {name: header.index(name.lower()) for name in wanted if name.lower() in header}
    columns: dict[str, list[float]] = {name: [] for name in places}
    for number, cells in enumerate(rows[1:], start + 2):
        if not any(cells) or cells == rows[0]:
            continue
        unfinished = number == len(lines) and not lines[-1].endswith("\n")
        may_lack_digits = len(cells) - 1 in places.values() and not _WHOLE_NUMBER.fullmatch(
            cells[-1]
        )
        if (
            any(cells[len(header) :])
            or len(cells) < len(header)
            or (unfinished and may_lack_digits)
        ):
            note(f"line {number} is cut off or has the wrong number of cells; it is left out")
            continue
        try:
            values = [_number(cells[place], delimiter) for place in places.values()]
        except ValueError as error:
            note(f"line {number} is left out: {error}")
            continue
        for column, value in zip(columns.values(), values, strict=True):
            column.append(value)
    return columns


def _names_the_steps(line: str) -> bool:
    return STEP in (cell.lower() for cell in _cells(line, max(_DELIMITERS, key=line.count)))


def _cells(line: str, delimiter: str) -> list[str]:
    """One line is one row, so that a stray quote can't swallow the rows after it."""
    try:
        row = next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        row = [line]
    return [cell.strip() for cell in row]


def _number(cell: str, delimiter: str) -> float:
    if cell.lower() in _BLANKS:
        return math.nan
    # Where commas don't separate cells they are decimal marks, unless they could group thousands.
    ambiguous = delimiter == "," or re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell)
    try:
        return float(cell if ambiguous else cell.replace(",", "."))
    except ValueError:
        raise ValueError(f"{cell[:40]!r} is not a plain number") from None


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A name that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in (header, *rows):
        writer.writerow(
            f"'{c}" if isinstance(c, str) and re.match(r"[=+\-@\t\r]", c) else c for c in row
        )
    with atomic_write(path) as file:
        file.write(text.getvalue().encode(errors="replace"))
