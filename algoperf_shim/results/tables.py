"""Reads a CSV log, even one that a crash cut off or a spreadsheet saved again; and writes CSV."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ..files import atomic_write, parsing

Note = Callable[[str], None]

STEP = "global_step"
csv.field_size_limit(2**31 - 1)  # A damaged line is then only a row with too few cells.
_BLANKS = ("", "na", "n/a", "#n/a", "null", "none", "-")
_WHOLE_NUMBER = re.compile(r"-?\d*[.,]\d{6,}")  # So long that losing more digits changes nothing.


def read_columns(path: Path, wanted: Sequence[str], note: Note) -> dict[str, list[float]]:
    """Returns those of the wanted columns that a CSV log has, with NaN for a blank."""
    names = {name.lower(): name for name in wanted}
    found = read_cells(path, lambda heading: names.get(heading.lower()), note)
    return {n: [math.nan if x is None else x for x in found[n]] for n in wanted if n in found}


def read_cells(
    path: Path, name_of: Callable[[str], str | None], note: Note
) -> dict[str, list[float | None]]:
    """Returns the columns whose headings `name_of` gives a name, with `None` for a blank.

    A row that can't be trusted is left out, and `note` is told.
    """
    with parsing(path):
        return _cells(path, name_of, note)


def _cells(
    path: Path, name_of: Callable[[str], str | None], note: Note
) -> dict[str, list[float | None]]:
    rows, mark, is_ended = _rows(path, note)
    (_, header), *body = [*rows] or [(0, [])]
    places: dict[str, int] = {}
    for place, heading in enumerate(header):
        if (name := name_of(heading)) and places.setdefault(name, place) != place:
            note(f"has two columns of one name: {name}")
            return {}
    columns: dict[str, list[float | None]] = {name: [] for name in places}
    for line, cells in (row for row in body if any(row[1]) and row[1] != header):
        may_lack_digits = len(cells) - 1 in places.values() and not _WHOLE_NUMBER.fullmatch(
            cells[-1]
        )
        is_cut = may_lack_digits and line == body[-1][0] and not is_ended
        if any(cells[len(header) :]) or len(cells) < len(header) or is_cut:
            note(f"line {line} is cut off or has the wrong number of cells; it is left out")
            continue
        try:
            values = [_number(cells[at], mark, name == STEP) for name, at in places.items()]
        except ValueError as error:
            note(f"line {line} is left out: {error}")
            continue
        for column, value in zip(columns.values(), values, strict=True):
            column.append(value)
    return columns


def read_headings(path: Path, note: Note) -> list[str]:
    """Returns the headings of a CSV log."""
    with parsing(path):
        return next(_rows(path, note)[0], (0, []))[1]


def _number(cell: str, mark: str, is_whole: bool) -> float | None:
    if cell.lower() in _BLANKS:
        return None
    try:
        if (value := float(cell.replace(mark, "."))) % 1 == 0 or not is_whole or math.isnan(value):
            return value
    except ValueError:
        pass
    raise ValueError(f"{cell[:40]!r} is not a plain number. Save it without thousands separators")


def _rows(path: Path, note: Note) -> tuple[Iterator[tuple[int, list[str]]], str, bool]:
    """Returns the numbered rows, the decimal mark, and whether the last line is complete."""
    try:
        data = path.read_bytes()
    except OSError as error:
        note(f"can't be read ({error.strerror})")
        return iter(()), ".", True
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\0", "")
    lines = io.StringIO(text, newline=None).readlines()
    start = next((n for n, line in enumerate(lines) if STEP in line.lower()), None)
    if start is None:
        note(f"has no {STEP} column" if text.strip() else "is empty")
        return iter(()), ".", True
    between = max(",;\t|", key=lines[start].count)
    body = lines[start + 1 :]
    mark = "." if between == "," or any("." in line for line in body) else ","
    # One line is one row, so that a stray quote can't swallow the rows after it.
    parsed = (
        csv.reader([line], delimiter=between, skipinitialspace=True) for line in lines[start:]
    )
    cells = ([cell.strip() for cell in next(row, [])] for row in parsed)
    return enumerate(cells, start + 1), mark, lines[-1].endswith("\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes a CSV file, with an apostrophe before text that a spreadsheet would run."""
    import pandas  # It is slow to import, and reading logs does not need it.

    cells = [[_inert(cell) for cell in row] for row in (header, *rows)]
    frame = pandas.DataFrame(cells, dtype=object)
    text = frame.to_csv(header=False, index=False, na_rep="nan", lineterminator="\n")
    with atomic_write(path) as file:
        file.write(text.encode(errors="replace"))


def _inert(cell: object) -> object:
    """Returns a cell that no spreadsheet takes for a formula, and a blank for `None`."""
    if isinstance(cell, str) and re.match(r"[=+\-@\t\r]", cell):
        return f"'{cell}"
    return "" if cell is None else cell
