"""Usage: algoperf-shim study [flags]

Runs submissions × workloads × studies × trials into the official layout, ready for `score`,
`compare` and `report`. Run the same command again to continue: finished trials are kept.
"""

import collections
from collections.abc import Sequence

from absl import flags

from ..api.running import StudyArguments, TrialsFailed, study
from . import options
from .console import errors, output, print_table


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `study`."""
    options.define(values, StudyArguments)


def main(values: flags.FlagValues, arguments: Sequence[str]) -> int:
    """Runs `study`, and returns its exit status."""
    options.refuse_arguments(arguments)
    try:
        done = study(**options.launched(values, StudyArguments))
    except TrialsFailed as error:
        done = error.study
    endings: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for row in done.rows:
        endings[row["submission"]][row["ending"]] += 1
    kinds = list(dict.fromkeys(kind for counts in endings.values() for kind in counts))
    if rows := [[name, *(counts[kind] for kind in kinds)] for name, counts in endings.items()]:
        print_table("Trials", ["submission", *kinds], rows)
    output.print(
        f"\nLogs: {done.folder}. Next: `algoperf-shim score` or `report` on it.", soft_wrap=True
    )
    for failure in done.failures:
        errors.print(f"Error: {failure}", style="red", soft_wrap=True)
    return 1 if done.failures else 0
