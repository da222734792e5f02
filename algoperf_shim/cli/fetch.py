"""Usage: algoperf-shim fetch [WORKLOAD ...] [--data_dir=DIR]

Downloads and verifies the data of these workloads, by default all. Intact files are kept.
"""

from collections.abc import Sequence

from absl import flags

from ..api.inspecting import fetch
from ..api.running import RunArguments
from . import options
from .console import errors, output


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `fetch`."""
    options.define(values, RunArguments, "data_dir")


def main(values: flags.FlagValues, arguments: Sequence[str]) -> int:
    """Fetches every file, even if one fails, and returns the exit status."""
    rows = fetch(arguments, data_dir=values.data_dir).rows
    for row in rows:
        if row["error"]:
            errors.print(f"Error: {row['error']}", style="red", soft_wrap=True)
        else:
            output.print(f"{row['file']} is ready.")
    return 2 if any(row["error"] for row in rows) else 0
