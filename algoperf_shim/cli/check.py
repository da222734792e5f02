"""Usage: algoperf-shim check [SUBMISSION] [flags]

Trains a JAX submission, given as a file or by name, on a tiny workload, and looks for faults.
With --workload it also trains, evaluates and resumes on that one; the submission is then optional.
The exit status is 1 if it finds a failure. Warnings alone give 0, or 3 with --strict.
"""

from collections.abc import Sequence

import jax
from absl import flags

from ..api.inspecting import check
from ..api.running import RunArguments
from ..authoring.check import Result
from . import options
from .console import output


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `check`."""
    options.define(values, RunArguments, "tuning_ruleset", "tuning_search_space", "data_dir")
    flags.DEFINE_string("workload", None, "Also check this workload, a name or FILE.py.", values)
    flags.DEFINE_bool("strict", False, "Exit with 3 if there are warnings and no failure.", values)


def main(values: flags.FlagValues, arguments: Sequence[str]) -> int:
    """Runs `check`, and returns its exit status."""
    chosen = values.flag_values_dict()
    strict = chosen.pop("strict")
    named = options.one_submission(arguments) if arguments or not chosen["workload"] else None
    jax.config.update("jax_platforms", "cpu")  # Its runs are compared with simulated devices.
    found = check(named, on_result=_show, **chosen)
    output.print(f"\nFailures: {found.failures}. Warnings: {found.warnings}.", style="bold")
    return 1 if found.failures else 3 if found.warnings and strict else 0


def _show(result: Result) -> None:
    if result.skipped:
        output.print(f"skipped  {result.name}: {result.skipped}", style="dim")
    elif not result.findings:
        output.print(f"ok       {result.name}", style="green")
    for finding in result.findings:
        word, style = ("FAILURE", "red") if finding.is_failure else ("warning", "yellow")
        output.print(f"{word}  {result.name}: {finding.problem}", style=style, soft_wrap=True)
        output.print(f"         Fix: {finding.fix}", soft_wrap=True)
