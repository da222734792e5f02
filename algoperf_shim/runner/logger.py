"""Writes a trial's measurements as the official runner does: two CSV files and TensorBoard."""

import csv
import io
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tensorboardX import SummaryWriter

from submissions.core.fields import is_number, plain

from ..files import JsonObject, atomic_write


class Row(NamedTuple):
    values: JsonObject
    is_eval: bool
    wall_time: float


class _Table:
    """A CSV file that is appended to, and rewritten only when it gains a column."""

    def __init__(self, path: Path, rows: list[JsonObject]) -> None:
        self._path, self._rows = path, rows
        self._columns = list(dict.fromkeys(name for row in rows for name in sorted(row)))
        if rows:
            self._rewrite()
        else:
            path.unlink(missing_ok=True)

    def append(self, row: JsonObject) -> None:
        self._rows.append(row)
        if new := sorted(row.keys() - set(self._columns)):
            self._columns += new
            self._rewrite()
        else:
            with self._path.open("ab") as file:
                file.write(self._encode([row]))

    def _rewrite(self) -> None:
        with atomic_write(self._path) as file:
            file.write(self._encode([{name: name for name in self._columns}, *self._rows]))

    def _encode(self, rows: Iterable[JsonObject]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue().encode()


class MetricsLogger:
    """Starts the logs afresh from `rows`.

    A checkpoint holds the rows logged up to it. Starting from those drops whatever a killed run
    logged afterwards, which the resumed run is about to log again. Without a folder, it only
    keeps the rows.
    """

    def __init__(self, folder: Path | None, rows: Iterable[Row] = ()) -> None:
        self.rows, self._writes = list(rows), folder is not None
        if folder is None:
            return
        self._all = _Table(folder / "measurements.csv", [r.values for r in self.rows])
        evaluations = [r.values for r in self.rows if r.is_eval]
        self._evaluations = _Table(folder / "eval_measurements.csv", evaluations)
        for old in folder.glob("events.out.tfevents.*"):
            old.unlink()
        self._events = SummaryWriter(str(folder), flush_secs=5)
        for row in self.rows:
            self._add_events(row)

    def append_scalar_metrics(
        self,
        metrics: Mapping[str, object],
        global_step: int,
        preemption_count: int | None = None,
        is_eval: bool = False,
    ) -> None:
        values = {str(name): _cell(value) for name, value in metrics.items()}
        values["global_step"] = int(global_step)
        if preemption_count is not None:
            values["preemption_count"] = preemption_count
        row = Row(values, is_eval, time.time())
        self.rows.append(row)
        if not self._writes:
            return
        self._all.append(values)
        if is_eval:
            self._evaluations.append(values)
        self._add_events(row)

    def finish(self) -> None:
        if self._writes:
            self._events.close()

    def _add_events(self, row: Row) -> None:
        for name, value in row.values.items():
            if is_number(value) and name != "global_step":
                self._events.add_scalar(name, value, row.values["global_step"], row.wall_time)


def _cell(value: Any) -> float | str | None:
    value = plain(value.reshape(()) if getattr(value, "size", None) == 1 else value)
    return value if value is None or isinstance(value, (int, float, str)) else str(value)
