"""Writes a trial's measurements as the official runner does: two CSV files and TensorBoard."""

import csv
import io
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from submissions.core.fields import plain

from ..files import JsonObject, append, atomic_write
from .dashboard import Dashboard
from .events import new_event_file, scalars_record


class Row(NamedTuple):
    values: JsonObject
    is_eval: bool
    wall_time: float


class _Table:
    """A CSV file that is appended to. New columns go last, so old lines only gain commas."""

    def __init__(self, path: Path, rows: list[JsonObject]) -> None:
        self._path = path
        self._columns: dict[str, None] = {}
        self._lines: list[tuple[bytes, int]] = []  # Each with the number of its cells.
        for row in rows:
            self._add(row)
        if rows:
            self._rewrite()
        else:
            path.unlink(missing_ok=True)

    def append(self, row: JsonObject) -> None:
        width = len(self._columns)
        line = self._add(row)
        if len(self._columns) == width:
            append(self._path, line + b"\n")
        else:
            self._rewrite()

    def _add(self, row: JsonObject) -> bytes:
        self._columns.update(dict.fromkeys(sorted(k for k in row if k not in self._columns)))
        line = _line(map(row.get, self._columns))
        self._lines.append((line, len(self._columns)))
        return line

    def _rewrite(self) -> None:
        width = len(self._columns)
        with atomic_write(self._path) as file:
            file.write(_line(self._columns) + b"\n")
            file.writelines(line + b"," * (width - cells) + b"\n" for line, cells in self._lines)


def _line(cells: Iterable[object]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(cells)
    return text.getvalue().removesuffix("\r\n").encode()


class _Files:
    """No file stays open and nothing is buffered, so there is nothing to close."""

    def __init__(self, folder: Path, rows: list[Row]) -> None:
        self._all = _Table(folder / "measurements.csv", [r.values for r in rows])
        evaluations = [r.values for r in rows if r.is_eval]
        self._evaluations = _Table(folder / "eval_measurements.csv", evaluations)
        self._events = new_event_file(folder)
        append(self._events, b"".join(map(_event, rows)))

    def add(self, row: Row) -> None:
        self._all.append(row.values)
        if row.is_eval:
            self._evaluations.append(row.values)
        append(self._events, _event(row))


class MetricsLogger:
    """Starts the logs afresh from `rows`.

    A checkpoint holds the rows logged up to it. Starting from those drops whatever a killed run
    logged afterwards, which the resumed run is about to log again. Until it has a folder, it only
    keeps the rows.
    """

    def __init__(
        self, folder: Path | None, rows: Iterable[Row] = (), dashboard: Dashboard | None = None
    ) -> None:
        self.rows, self._dashboard = list(rows), dashboard
        self._files: _Files | None = None
        if folder is not None:
            self.write_to(folder)

    def write_to(self, folder: Path) -> None:
        self._files = _Files(folder, self.rows)
        if self._dashboard is not None:
            self._dashboard.start(folder)
            for row in self.rows:
                self._dashboard.log(row.values)

    def append_scalar_metrics(
        self,
        metrics: Mapping[str, object],
        global_step: int,
        preemption_count: int | None = None,
        is_eval: bool = False,
    ) -> None:
        values = {str(k): v if type(v) is float else _cell(v) for k, v in metrics.items()}
        values["global_step"] = int(global_step)
        if preemption_count is not None:
            values["preemption_count"] = preemption_count
        self.rows.append(row := Row(values, is_eval, time.time()))
        if self._files is not None:
            self._files.add(row)
            if self._dashboard is not None:
                self._dashboard.log(values)

    def finish(self) -> None:
        self._files = None


def _event(row: Row) -> bytes:
    return scalars_record(row.values, row.values["global_step"], row.wall_time)


def _cell(value: Any) -> float | str | None:
    value = plain(value.reshape(()) if getattr(value, "size", None) == 1 else value)
    return value if value is None or isinstance(value, (int, float, str)) else str(value)
