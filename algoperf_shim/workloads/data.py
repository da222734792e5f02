"""Finds a data file in the user's folder, or downloads it into a cache, and verifies it."""

import dataclasses
import gzip
import hashlib
import shlex
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import rich.progress
from rich.console import Console

from ..cache import cache_dir
from ..errors import ShimError

_PASSING = (408, 429, 500, 502, 503, 504)  # The statuses after which another try may help.
_PAUSES = (1, 2, 4)


def unpacked(data: bytes) -> bytes:
    """Returns a file's content, which a browser may or may not have unpacked from gzip."""
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def plain_text(data: bytes) -> bytes:
    """Undoes what an editor or a Windows checkout does to a text file."""
    return data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


@dataclasses.dataclass(frozen=True)
class DataFile:
    """A data file has a download address and a checksum of its content.

    `sha256` is taken of what the function `content` makes of the file's bytes.

    A file without a `url` is never downloaded. It comes from the Debian package `package`.
    """

    folder: str
    name: str
    url: str | None
    sha256: str
    content: Callable[[bytes], bytes] = unpacked
    system_dir: str | None = None  # Where a system package may have put it.
    package: str | None = None

    def read(self, data_dir: str | None) -> bytes:
        """Returns the verified content. It is downloaded if need be, but not with a `data_dir`."""
        root = Path(data_dir).expanduser() if data_dir else None
        folders = [root / self.folder, root] if root else []
        folders += [Path(self.system_dir)] if self.system_dir else []
        names = dict.fromkeys((self.name, self.name.removesuffix(".gz").removesuffix(".dz")))
        found = [folder / name for folder in folders for name in names if (folder / name).is_file()]
        for path in found:
            if (content := self._verified(path)) is not None:
                return content
        if self.url is None:
            problem = f"{found[0]} is damaged, or is another version" if found else None
            raise self._not_installed(problem or f"{self.name} is missing")
        if root is None:
            return self.fetch(cache_dir())
        command = f"algoperf-shim fetch --data_dir={shlex.quote(str(root))}"
        fix = f"Run `{command}`, or save {self.url} there."
        if found:
            raise ShimError(f"{found[0]} is damaged, or is another file. {fix}")
        raise ShimError(f"{root / self.folder / self.name} is missing. {fix}")

    def _not_installed(self, problem: str) -> ShimError:
        return ShimError(
            f"{problem}. Install Debian's package {self.package}, or copy its file "
            f"{self.system_dir}/{self.name} into a folder DIR and pass --data_dir=DIR."
        )

    def ensure(self, data_dir: str | None) -> None:
        """Downloads the file, into `data_dir` too, unless it is there."""
        try:
            self.read(data_dir)
        except ShimError:
            if not data_dir or self.url is None:
                raise
            self.fetch(Path(data_dir).expanduser())

    def _verified(self, path: Path) -> bytes | None:
        try:
            content = self.content(path.read_bytes())
        except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error):
            return None
        return content if hashlib.sha256(content).hexdigest() == self.sha256 else None

    def fetch(self, root: Path) -> bytes:
        """Downloads the file unless it is there and whole. Only a good copy replaces a bad."""
        path = root / self.folder / self.name
        if path.is_file() and (content := self._verified(path)) is not None:
            return content
        if self.url is None:
            raise self._not_installed(f"{self.name} is missing")
        advice = (
            f"Try again, or save the file as DIR/{self.folder}/{self.name} and pass --data_dir=DIR."
        )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                partial = Path(scratch, self.name)
                _download(self.url, partial)
                if (content := self._verified(partial)) is None:
                    raise ShimError(f"{self.url} arrived with the wrong checksum. {advice}")
                partial.replace(path)
        except OSError as error:  # The errors of `requests` are among these.
            if (answer := getattr(error, "response", None)) is not None:
                way = (
                    advice
                    if answer.status_code in _PASSING
                    else advice.replace("Try again, or s", "S")
                )
                raise ShimError(
                    f"The server answers {answer.status_code} {answer.reason} for {self.url}. {way}"
                ) from None
            reason = error.strerror or type(error).__name__
            raise ShimError(
                f"{self.url} can't be saved to {path.parent} ({reason}). {advice}"
            ) from None
        return content


class _Bar:
    """A rich progress bar with the interface that pooch drives."""

    def __init__(self, progress: rich.progress.Progress, name: str) -> None:
        self._progress, self._task = progress, progress.add_task(name, total=None)
        self.total = 0

    def update(self, size: int) -> None:
        self._progress.update(self._task, advance=size, total=self.total or None)

    def reset(self) -> None:
        self._progress.reset(self._task)

    def close(self) -> None:
        self._progress.refresh()


def _download(url: str, path: Path) -> None:
    import pooch
    import requests

    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.DownloadColumn())
    with rich.progress.Progress(*columns, console=Console(stderr=True)) as progress:
        bar = _Bar(progress, path.name)
        download = pooch.HTTPDownloader(progressbar=bar, chunk_size=1 << 16, timeout=30)
        for pause in (*_PAUSES, None):
            try:
                return download(url, str(path), None)
            except requests.HTTPError as error:
                if pause is None or error.response.status_code not in _PASSING:
                    raise
                asked = error.response.headers.get("Retry-After", "")
                time.sleep(min(int(asked), 60) if asked.isdecimal() else pause)
