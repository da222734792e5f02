"""Where an experiment is written, and who may write there."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from ...errors import ShimError, is_disk_full
from ..plan.options import Options

_LOCK = ".lock"
_DISCARDED = ".discarded"  # It marks a folder whose contents were being removed.


def workload_folder(options: Options, submission_name: str, workload_name: str) -> Path:
    """Returns the folder `EXPERIMENT_DIR/NAME/WORKLOAD_jax` for a run.

    Without a name, runs are numbered: `nadamw`, `nadamw_2`, and so on. Resuming and overwriting
    then mean the last of them.
    """
    root = Path(options.experiment_dir).expanduser()
    leaf = f"{workload_name}_jax"
    if options.experiment_name:
        name = Path(options.experiment_name)
        if name.is_absolute() or ".." in name.parts:
            raise ShimError(
                f"--experiment_name={name} leads outside --experiment_dir. Give a plain name."
            )
        return root / name / leaf
    pattern = rf"{re.escape(submission_name)}(?:_(\d+))?"
    matches = (re.fullmatch(pattern, path.parent.name) for path in root.glob(f"*/{leaf}"))
    number = max((int(match[1] or 1) for match in matches if match), default=0)
    if not (options.resume_last_run or options.overwrite):
        number += 1
    return root / (f"{submission_name}_{number}" if number > 1 else submission_name) / leaf


@contextlib.contextmanager
def claim(folder: Path, resume: bool, overwrite: bool, wait: bool = False) -> Iterator[None]:
    """Holds the folder for this process. The system frees the lock if the process is killed."""
    lock = filelock.FileLock(folder / _LOCK, timeout=-1 if wait else 0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise ShimError(
            f"Another run is using {folder}. Wait for it, or choose another --experiment_dir."
        ) from None
    except OSError as error:
        if is_disk_full(error):
            raise
        raise ShimError(
            f"{folder} can't be written: {error.strerror}. Choose another --experiment_dir."
        ) from None
    try:
        if is_discarded(folder):
            discard(folder)
        if _contents(folder) and not (resume or overwrite):
            raise ShimError(
                f"{folder} already holds an experiment. Continue it with --resume_last_run, "
                "replace it with --overwrite, or choose another --experiment_name."
            )
        yield
    finally:
        lock.release()


def discard(folder: Path) -> None:
    """Empties a claimed folder. If that is cut short, no run takes the rest for an experiment."""
    (folder / _DISCARDED).touch()
    for path in _contents(folder):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    (folder / _DISCARDED).unlink()


def is_discarded(folder: Path) -> bool:
    """Returns whether the removal of a folder's contents was begun and not finished."""
    return (folder / _DISCARDED).exists()


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name not in (_LOCK, _DISCARDED)]


def write_heartbeat(folder: Path) -> None:
    """Touches a claimed folder's lock, to show a watcher on any machine that work goes on."""
    with contextlib.suppress(OSError):
        os.utime(folder / _LOCK)


def last_heartbeat(folder: Path) -> int | None:
    """Returns when `write_heartbeat` last touched the folder, in nanoseconds, or `None`."""
    try:
        return (folder / _LOCK).stat().st_mtime_ns
    except OSError:
        return None
