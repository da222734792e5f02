"""Usage: algoperf-shim compare DIR [flags]

Shows each submission's final validation loss and metric at an equal budget, with 95% intervals
over the seeds. The workload's own metric decides the verdict against --baseline. DIR holds a study
that was run with --nostop_at_target.
"""

from collections.abc import Sequence

from absl import flags

from ..api.judging import Comparison, compare
from ..results.problems import in_brief
from .console import errors, output, print_table
from .score import one_folder


def define_output(values: flags.FlagValues) -> None:
    """Defines the flag --output_dir."""
    flags.DEFINE_string("output_dir", None, "Also write the results into this folder.", values)


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `compare`."""
    flags.DEFINE_string("baseline", None, "Show differences from this submission.", values)
    define_output(values)


def show(found: Comparison, folder: str | None) -> None:
    """Prints a comparison and its warnings, and writes it into `folder` if one is given."""
    for warning in in_brief(found.problems):
        errors.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    if folder:  # Before printing, which a closed pipe may cut short.
        found.write(folder)
    print_table(
        "Final validation results, with 95% intervals over the seeds",
        found.table.header,
        found.table.rows,
    )
    if folder:
        output.print(f"\nWritten to {folder}.", soft_wrap=True)


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Runs `compare`, and prints its result."""
    show(compare(one_folder(arguments), baseline=values.baseline), values.output_dir)
