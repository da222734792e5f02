"""Reads a CSV log, even one that a crash cut off or a spreadsheet saved again; and writes CSV."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ..files import atomic_write
from .numerals import decimal_marks, read_number

Note = Callable[[str], None]

STEP = "global_step"
_DELIMITERS = ",;\t|"
_BLANKS = ("", "na", "n/a", "#n/a", "null", "none", "-")
_WHOLE_NUMBER = re.compile(r"-?\d*[.,]\d{6,}")  # So long that losing more digits changes nothing.


def read_columns(path: Path, wanted: Sequence[str], note: Note) -> dict[str, list[float]]:
    """Those of the wanted columns that the file has, with NaN for a blank."""
    names = {name.lower(): name for name in wanted}
    found = read_cells(path, lambda heading: names.get(heading.lower()), note)
    return {
        name: [math.nan if value is None else value for value in found[name]]
        for name in wanted
        if name in found
    }


def read_cells(
    path: Path, name_of: Callable[[str], str | None], note: Note
) -> dict[str, list[float | None]]:
    """The columns whose headings `name_of` gives a name, with `None` for a blank.

    A row that can't be trusted is left out, and `note` is told.
    """
    lines, start, delimiter = _lines(path, note)
    if not lines:
        return {}
    rows = [_cells(line, delimiter) for line in lines[start:]]
    header, places = rows[0], dict[str, int]()
    for place, heading in enumerate(header):
        if (name := name_of(heading)) and places.setdefault(name, place) != place:
            note(f"has two columns of one name: {name}")
            return {}
    whole = {}
    for number, cells in enumerate(rows[1:], start + 2):
        if not any(cells) or cells == header:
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
        else:
            whole[number] = cells
    read = _number_reader(header, list(whole.values()), delimiter)
    columns: dict[str, list[float | None]] = {name: [] for name in places}
    for number, cells in whole.items():
        try:
            values = [
                None if cells[i].lower() in _BLANKS else read(cells[i]) for i in places.values()
            ]
        except ValueError as error:
            note(f"line {number} is left out: {error}")
            continue
        for column, value in zip(columns.values(), values, strict=True):
            column.append(value)
    return columns


def read_headings(path: Path, note: Note) -> list[str]:
    lines, start, delimiter = _lines(path, note)
    return _cells(lines[start], delimiter) if lines else []


def _lines(path: Path, note: Note) -> tuple[list[str], int, str]:
    """With the header's index and the delimiter. A file without a header has no lines."""
    try:
        data = path.read_bytes()
    except OSError as error:
        note(f"can't be read ({error.strerror})")
        return [], 0, ""
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\0", "")
    lines = io.StringIO(text, newline=None).readlines()
    start = next((i for i, line in enumerate(lines) if _names_the_steps(line)), None)
    if start is None:
        note(f"has no {STEP} column" if text.strip() else "is empty")
        return [], 0, ""
    return lines, start, max(_DELIMITERS, key=lines[start].count)


def _number_reader(
    header: list[str], rows: list[list[str]], delimiter: str
) -> Callable[[str], float]:
    """A file with commas only between its cells has decimal points, as the runners write it."""
    if delimiter == "," and not any("," in "".join(row) for row in rows):
        marks = {"."}
    else:
        steps = [heading.lower() for heading in header].index(STEP)
        marks = decimal_marks({cell for row in rows for cell in row}, (row[steps] for row in rows))
    return lambda cell: read_number(cell, marks)


def _names_the_steps(line: str) -> bool:
    return STEP in (cell.lower() for cell in _cells(line, max(_DELIMITERS, key=line.count)))


def _cells(line: str, delimiter: str) -> list[str]:
    """One line is one row, so that a stray quote can't swallow the rows after it."""
    try:
        row = next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        row = [line]
    return [cell.strip() for cell in row]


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
