"""TensorBoard's event file. It is written at once, so that no thread has to be waited for."""

import struct
import time
from collections.abc import Mapping
from pathlib import Path

import google_crc32c
from tensorboardX.proto.event_pb2 import Event

from ..files import append

_PREFIX = "events.out.tfevents"


def new_event_file(folder: Path) -> Path:
    """It takes the place of any earlier one."""
    for old in folder.glob(f"{_PREFIX}.*"):
        old.unlink()
    path = folder / f"{_PREFIX}.{time.time_ns()}"
    append(path, _record(Event(wall_time=time.time(), file_version="brain.Event:2")))
    return path


def scalars_record(values: Mapping[str, object], step: int, wall_time: float) -> bytes:
    """One event with all the numbers in `values`."""
    event = Event(wall_time=wall_time, step=step)
    add = event.summary.value.add
    for name, value in values.items():
        if type(value) in (float, int) and name != "global_step":
            add(tag=name, simple_value=value)
    return _record(event)


def _record(event: Event) -> bytes:
    """In the TFRecord format."""
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
