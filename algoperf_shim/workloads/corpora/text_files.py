"""Reads a text file, or a folder of them, as UTF-8 with Unix line ends."""

import functools
import hashlib
import json
import logging
import os
from pathlib import Path

from ...errors import ShimError

_LOG = logging.getLogger(__name__)
_CHUNK_CHARACTERS = 2**20
_NAMES_SHOWN = 5


def files_in(path: Path) -> tuple[list[Path], list[Path]]:
    """Returns the files to read, in the same order everywhere, and the hidden ones that are not."""
    if path.is_file():
        return [path], []
    if not path.is_dir():
        raise ShimError(f"There is no file or folder {path}. Give `text` the path of one.")
    visible, hidden = [], []
    for folder, subfolders, names in os.walk(path):
        hidden += [Path(folder, name) for name in subfolders + names if name.startswith(".")]
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        visible += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(filter(Path.is_file, visible), key=Path.as_posix), sorted(hidden)


def read_text(path: Path) -> bytearray:
    """Returns the text of a file, or that of a folder's files one after another.

    Of a folder, it leaves out hidden files, files that are not text and second copies, which could
    put held-out text into training. A warning names them.
    """
    files, hidden = files_in(path)
    text, seen = bytearray(), set()
    not_text, copies = [], []
    for file in files:
        start = len(text)
        digest = _append(file, text)
        if digest is None and file == path:
            raise ShimError(f"{path} is not text in UTF-8 or UTF-16. Save it as plain UTF-8 text.")
        if digest is None:
            not_text.append(file)
            del text[start:]
        elif digest in seen and len(text) > start:
            copies.append(file)
            del text[start:]
        elif len(text) > start and not text.endswith(b"\n"):
            text += b"\n"
        seen.add(digest)
    _warn_once(path, tuple(hidden), reason="is hidden")
    _warn_once(path, tuple(not_text), reason="is not text in UTF-8 or UTF-16")
    _warn_once(path, tuple(copies), reason="repeats another file")
    return text


def _append(file: Path, text: bytearray) -> str | None:
    """Appends the file's text in chunks, and returns its digest, or `None` if it is not text."""
    digest = hashlib.sha256()
    try:
        with file.open("rb") as binary:
            encoding = json.detect_encoding(binary.read(4))  # It reads the byte order mark.
        with file.open(encoding=encoding) as lines:
            while chunk := lines.read(_CHUNK_CHARACTERS).encode():
                if b"\0" in chunk:
                    return None
                text += chunk
                digest.update(chunk)
    except UnicodeError:
        return None
    except OSError as error:
        raise ShimError(f"{file} can't be read: {error.strerror}.") from None
    return digest.hexdigest()


@functools.cache
def _warn_once(folder: Path, files: tuple[Path, ...], reason: str) -> None:
    if files:
        names = ", ".join(str(file.relative_to(folder)) for file in files[:_NAMES_SHOWN])
        more = f" and {len(files) - _NAMES_SHOWN} more" if len(files) > _NAMES_SHOWN else ""
        _LOG.warning("Of %s, what %s is left out: %s%s.", folder, reason, names, more)
