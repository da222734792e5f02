"""Small workloads on real data, and the loading of a user's own.

A reference is `NAME`, `NAME:OPTION=VALUE:...`, `FILE.py` or `FILE.py:NAME`.
"""

from collections.abc import Iterable
from pathlib import Path

import jax

from .. import spec
from ..declaring import PathLike
from . import built_in, in_files
from .base import SmallWorkload
from .batches import Batch
from .built_in import GROUPS, NAMES, SUITE, builtin, builtin_class, files_to_fetch, reference_of
from .digests import data_digest
from .names import name_of
from .own.made import make_workload

__all__ = [
    "GROUPS",
    "NAMES",
    "SUITE",
    "builtin",
    "builtin_class",
    "data_digest",
    "example_batch",
    "expanded",
    "file_of",
    "files_to_fetch",
    "load_workload",
    "make_workload",
    "name_of",
    "prepare_data",
    "reference_of",
    "workload_name",
]


def expanded(references: Iterable[str]) -> list[str]:
    """Replaces each group, and each file that defines several workloads, by its workloads.

    Options after a group's name go to each of them.
    """
    return [own for reference in references for own in _members(reference)]


def _members(reference: str) -> list[str]:
    group, colon, options = reference.partition(":")
    if group in GROUPS:
        return [f"{name}{colon}{options}" for name in GROUPS[group]]
    path = file_of(reference)
    if path is None or not reference.endswith(".py") or not path.is_file():
        return [reference]
    names = in_files.defined_in(path)
    return [f"{reference}:{name}" for name in names] if len(names) > 1 else [reference]


def file_of(reference: str) -> Path | None:
    """Returns the user's file that the reference names, or `None` for a built-in workload."""
    return None if built_in.is_builtin(reference) else _split(reference)[0]


def _split(reference: str) -> tuple[Path, str]:
    file, _, chosen = reference.partition(".py:")
    return Path(f"{file}.py" if chosen else reference).expanduser(), chosen


def workload_name(reference: str) -> str:
    """Returns the name for `get_batch_size` and for folders: FILE_NAME for `FILE.py:NAME`."""
    if built_in.is_builtin(reference):
        name, options = built_in.parsed(reference)
        return name_of(built_in.without_data(name, options))
    path, chosen = _split(reference)
    if not path.is_file():
        raise built_in.unknown_workload(reference)
    return f"{path.stem}_{chosen}" if chosen else path.stem


def load_workload(reference: str) -> tuple[str, spec.Workload]:
    """Returns the name and a new object for a workload's reference."""
    if built_in.is_builtin(reference):
        name, options = built_in.parsed(reference)
        workload = built_in.without_data(name, options)
        return name_of(workload), built_in.with_text_checked(workload)
    path, chosen = _split(reference)
    return workload_name(reference), in_files.load_from(path, chosen)


def prepare_data(workload: spec.Workload, data_dir: PathLike | None) -> str:
    """Returns the `data_dir` to pass to the workload. For ours, "" means the download cache.

    It reads and verifies the data of one of ours, so that a problem shows before training.
    """
    if not isinstance(workload, SmallWorkload):
        return str(Path(data_dir or "~/data").expanduser())  # As the official runner passes it.
    workload.splits(str(data_dir or ""))
    return str(data_dir or "")


def example_batch(workload: spec.Workload, batch_size: int, data_dir: PathLike | None) -> Batch:
    """Returns a batch to trace with. The built-in workloads need no data for that."""
    if hasattr(workload, "example_batch"):
        return workload.example_batch(batch_size)
    rng = jax.random.PRNGKey(0)
    return next(
        workload._build_input_queue(rng, "train", prepare_data(workload, data_dir), batch_size)
    )
