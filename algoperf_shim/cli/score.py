"""Usage: algoperf-shim score DIR [flags]

Scores the logs in DIR, ours or the official runner's, as the leaderboard does.
"""

from collections.abc import Sequence
from typing import Any

from absl import flags

from ..api.judging import score
from ..errors import ShimError
from ..results import summary
from ..results.problems import by_kind, in_brief
from ..results.scoring import Scores
from .console import errors, output, print_table


def define_scoring(values: flags.FlagValues) -> None:
    """Defines the flags that `score` and `report` share."""
    flags.DEFINE_enum(
        "tuning_ruleset",
        None,
        ["external", "self"],
        "Assume this ruleset for logs that record none. With self, only a first trial counts.",
        values,
    )
    flags.DEFINE_enum(
        "by",
        None,
        ["time", "steps"],
        "Score the time or the steps to each target. The default is the time if every "
        "trial was timed, and else the steps.",
        values,
    )
    flags.DEFINE_string(
        "baseline", None, "Show speed-ups over this submission, which must be in DIR.", values
    )
    flags.DEFINE_bool(
        "all_warnings",
        False,
        "Print every warning, where the default groups those of a kind.",
        values,
    )


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `score`."""
    define_scoring(values)
    flags.DEFINE_string(
        "output_dir",
        None,
        "Write the scores, times and speed-ups into this folder, as CSV files.",
        values,
    )
    flags.DEFINE_bool("strict", False, "Exit with status 1 if the logs have any problem.", values)


def one_folder(arguments: Sequence[str]) -> str:
    """Returns the one positional argument, which names a folder of logs."""
    if len(arguments) != 1:
        raise ShimError("Name one folder of logs, such as a study's --experiment_dir.")
    return arguments[0]


def scoring_of(values: flags.FlagValues) -> dict[str, Any]:
    """Returns the scoring flags as keyword arguments."""
    return {name: values[name].value for name in ("by", "baseline", "tuning_ruleset")}


def warn(scores: Scores, values: flags.FlagValues) -> None:
    """Prints the problems in the logs, grouped by kind unless --all_warnings is set."""
    every = [str(problem) for kind in by_kind(scores.problems) for problem in kind]
    shown = every if values.all_warnings else list(in_brief(scores.problems))
    for warning in shown:
        errors.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    if len(shown) < len(every):
        errors.print(f"--all_warnings prints all {len(every):,}.", soft_wrap=True)


def main(values: flags.FlagValues, arguments: Sequence[str]) -> int:
    """Runs `score`, and returns its exit status."""
    found = score(one_folder(arguments), **scoring_of(values))
    warn(scores := found.scores, values)
    if values.output_dir:  # Before printing, which a closed pipe may cut short.
        found.write(values.output_dir)
    names = list(scores.ranking())
    speedups = values.baseline and summary.speedup_table(scores, values.baseline, names)
    if scores.why_steps:
        output.print(scores.why_steps, soft_wrap=True)
    leaderboard = summary.leaderboard(scores, names)
    print_table(f"Scores, and {scores.unit} to target", leaderboard.header, leaderboard.rows)
    if any(len(studies) > 1 for studies in scores.studies.values()):
        spread = summary.spread_table(scores, names)
        print_table("The spread over the seeds", spread.header, spread.rows)
    if speedups:
        print_table(
            f"Speed-ups over {values.baseline}, with 95% confidence intervals",
            speedups.header,
            speedups.rows,
        )
        basis = summary.speedup_basis(scores, values.baseline, names)
        for note in (basis, *summary.footnotes(speedups)):
            output.print(note, soft_wrap=True)
    if values.output_dir:
        output.print(f"\nWritten to {values.output_dir}.", soft_wrap=True)
    return 1 if values.strict and scores.problems else 0
