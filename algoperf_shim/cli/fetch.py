"""Usage: algoperf-shim fetch [WORKLOAD ...] [--data_dir=DIR]

Downloads and verifies the data of these workloads, by default all. Intact files are kept.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from .. import workloads
from ..errors import ShimError, did_you_mean
from ..workloads.data import DataFile
from . import options
from .console import errors, output


def define_flags(values: flags.FlagValues) -> None:
    options.define_data_dir(values)


def main(values: flags.FlagValues, arguments: Sequence[str]) -> int:
    """One failure does not keep the other files from arriving."""
    for name in arguments:
        if name not in workloads.NAMES:
            raise ShimError(f"There is no workload {name!r}.{did_you_mean(name, workloads.NAMES)}")
    classes = [workloads.builtin_class(name) for name in arguments or workloads.NAMES]
    failures = 0
    for file in (file for cls in classes for file in cls.files):
        try:
            _ensure(file, values.data_dir)
            output.print(f"{file.folder}/{file.name} is ready.")
        except ShimError as error:
            errors.print(f"Error: {error}", style="red", soft_wrap=True)
            failures += 1
    return 2 if failures else 0


def _ensure(file: DataFile, data_dir: str | None) -> None:
    try:
        file.read(data_dir)
    except ShimError:
        if not data_dir:
            raise
        file.fetch(Path(data_dir).expanduser())
