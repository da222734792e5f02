"""Writes files so that a crash leaves either the old content or the new."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from .errors import ShimError

JsonObject: TypeAlias = dict[str, Any]  # As it is read from a file, or will be written to one.

_MOST_LOG_BYTES = 2**30  # Parsing a log takes about ten times its size in memory.


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds `path` to any `OSError` in the block, since a failed write does not name its file."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Refuses a log that is too large to parse, where possible before any of it is read."""
    fix = "Check that it is the log, and remove the rows that you don't need, or move it away."
    if path.is_file() and (size := path.stat().st_size) > _MOST_LOG_BYTES:
        raise ShimError(f"{path} has {size / 2**30:,.1f} GiB, and a log may have 1 GiB. {fix}")
    try:
        yield
    except MemoryError:
        raise ShimError(f"{path} is too large for the free memory. {fix}") from None


def append(path: Path, data: bytes) -> None:
    """Appends bytes to a file. Unlike `atomic_write`, a crash may leave a part of them."""
    with naming(path), path.open("ab") as file:
        file.write(data)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` only once the block has ended without an error."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with naming(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    """Writes a JSON file atomically."""
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def read_json(path: Path) -> Any:
    """Reads a file that a run wrote."""
    try:
        with parsing(path):
            return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ShimError(f"{path} is damaged ({error}). Restore it, or remove it.") from None
