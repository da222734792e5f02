"""Writes a trial's measurements as the official runner does: two CSV files and TensorBoard."""

import csv
import io
import itertools
import json
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from submissions.core.hyperparameters import plain

from ...errors import ShimError
from ...files import JsonObject, append, atomic_write
from .dashboard import Dashboard
from .events import EventFile

_ROWS = "rows.jsonl"


class Row(NamedTuple):
    """A row holds the measurements that were logged at one step."""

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
    """Writes a trial's log files. `rows.jsonl` holds the rows from which a resume starts."""

    def __init__(self, folder: Path, rows: list[Row]) -> None:
        self._journal = folder / _ROWS
        with atomic_write(self._journal) as file:
            file.writelines(map(_json_line, rows))
        self._all = _Table(folder / "measurements.csv", [r.values for r in rows])
        evaluations = [r.values for r in rows if r.is_eval]
        self._evaluations = _Table(folder / "eval_measurements.csv", evaluations)
        self.events = EventFile(folder)
        for row in rows:
            self.events.add(row.values, row.values["global_step"], row.wall_time)

    def add(self, row: Row) -> None:
        append(self._journal, _json_line(row))
        self._all.append(row.values)
        self.events.add(row.values, row.values["global_step"], row.wall_time)
        if row.is_eval:
            self._evaluations.append(row.values)
            self.events.flush()


def _json_line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


def rows_at(folder: Path, progress: JsonObject) -> list[Row]:
    """Returns the rows logged up to a checkpoint. One of format version 1 holds them itself."""
    if isinstance(count := progress["rows"], list):
        return [Row(*row) for row in count]
    try:
        with (folder / _ROWS).open("rb") as file:
            rows = [Row(*json.loads(line)) for line in itertools.islice(file, count)]
    except (FileNotFoundError, ValueError, TypeError):
        rows = []
    if len(rows) < count:
        raise ShimError(
            f"{folder / _ROWS} is missing or damaged, and the checkpoint needs its logs. Restore "
            "it, or remove the trial's folder to start again."
        )
    return rows


class MetricsLogger:
    """Logs a trial's measurements, and rewrites the log files to start from `rows`.

    A checkpoint counts the rows logged up to it. Starting from those drops whatever a killed run
    logged afterwards, which the resumed run is about to log again. Until it has a folder, it only
    keeps the rows.
    """

    def __init__(
        self,
        folder: Path | None,
        rows: Iterable[Row] = (),
        dashboard: Dashboard | None = None,
        period: int = 500,
    ) -> None:
        self.period = period  # The steps between a submission's rows, unless it sets its own.
        self.rows = list(rows)
        self._dashboard = dashboard
        self._files: _Files | None = None
        if folder is not None:
            self.write_to(folder)

    def write_to(self, folder: Path) -> None:
        """Starts the log files in a folder, with the rows so far."""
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
        """Logs one row, with the signature of the official runner's logger."""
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
        """Closes the log files."""
        if self._files is not None:
            self._files.events.close()
        self._files = None


def _cell(value: Any) -> float | str | None:
    value = plain(value.reshape(()) if getattr(value, "size", None) == 1 else value)
    return value if value is None or isinstance(value, (int, float, str)) else str(value)
