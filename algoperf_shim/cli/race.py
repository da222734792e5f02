"""Usage: algoperf-shim race SUBMISSION ... [flags]

Tunes each submission with equal effort at several budgets, runs the winners on fresh seeds, and
shows how much smaller a budget each needs than its rivals for the same final validation loss.
Run the same command again to continue.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from ..api.racing import RaceArguments, race
from . import options
from .console import output, print_table
from .report import checked_formats, define_formats


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `race`."""
    options.define(values, RaceArguments)
    flags.DEFINE_string(
        "output_dir",
        None,
        "Save the tables and figures here. The default is `results` in --experiment_dir.",
        values,
    )
    define_formats(values, default="pdf,png,tex,md")


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Runs `race`, and prints its result."""
    formats = checked_formats(values.formats)
    done = race(list(arguments), **options.launched(values, RaceArguments, watched=False))
    folder = Path(values.output_dir or done.folder / "results").expanduser()
    done.save(folder, formats)  # Before printing, which a closed pipe may cut short.
    done.write_page(folder / "race.html")
    title = f"Speed-ups over {done.baseline} at equal final validation loss, with 95% intervals"
    speedups, rivals = done.tables["speedups"], done.tables["rivals"]
    print_table(title, speedups.header, speedups.rows)
    print_table("Mean speed-ups of each entry over each rival", rivals.header, rivals.rows)
    output.print()
    for note in done.notes:
        output.print(note, soft_wrap=True)
    output.print(f"\nThe tables, the figures and race.html are in {folder}.", soft_wrap=True)
