"""TensorBoard's event file. It is written at once, so that no thread has to be waited for."""

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

from ...files import naming

_PREFIX = "events.out.tfevents"


class EventFile:
    """Writes a trial's TensorBoard events, and replaces any earlier event file in its folder."""

    def __init__(self, folder: Path) -> None:
        for old in folder.glob(f"{_PREFIX}.*"):
            old.unlink()
        self._path = folder.absolute() / f"{_PREFIX}.{time.time_ns()}"
        self._writer = RecordWriter(str(self._path))
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add(self, values: Mapping[str, object], step: int, wall_time: float) -> None:
        """Writes one event with all the numbers in `values`."""
        event = Event(wall_time=wall_time, step=step)
        add = event.summary.value.add
        for name, value in values.items():
            if type(value) in (float, int) and name != "global_step":
                add(tag=name, simple_value=value)
        self._write(event)

    def _write(self, event: Event) -> None:
        with naming(self._path):
            self._writer.write(event.SerializeToString())

    def flush(self) -> None:
        """Writes the buffered events to disk."""
        with naming(self._path):
            self._writer.flush()

    def close(self) -> None:
        """Closes the file."""
        with contextlib.suppress(OSError):  # A full disk has been reported, and the CSV has it all.
            self._writer.close()
