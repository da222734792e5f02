"""Usage: algoperf-shim study [flags]

Runs submissions × workloads × studies × trials into the official layout, ready for `score`,
`compare` and `report`. Run the same command again to continue: finished trials are kept.
"""

import collections
from collections.abc import Sequence

from absl import flags

from ..api.running import TrialsFailed, study
from ..runner.plan.presets import BASELINE
from . import launching, options
from .console import errors, output, print_table


def define_flags(values: flags.FlagValues) -> None:
    options.define_submissions(values, [BASELINE, "nadamw"])
    options.define_ruleset(values, "The ruleset.", "self")
    options.define_search_space(values)
    options.define_overrides(values, " LABEL:KEY=VALUE sets it for one submission.")
    flags.DEFINE_multi_string(
        "batch_size",
        [],
        "Use this batch size, or with LABEL:SIZE, for one submission. The step hint is scaled to "
        "keep its number of examples.",
        values,
    )
    options.define_count(
        values,
        "num_tuning_trials",
        "The number of trials in a study under external tuning. The default is 5.",
        1,
        options.MAX_TRIALS,
    )
    flags.DEFINE_float(
        "max_steps_factor", 1, "End trials at this multiple of the step hint.", 0, 1e6, values
    )
    options.define_stop_at_target(values)
    launching.define_study_flags(values, "experiments/study")


def main(values: flags.FlagValues, arguments: Sequence[str]) -> int:
    options.refuse_arguments(arguments)
    given = launching.with_launch(options.options_of(values))
    labelled = (item.rpartition(":") for item in given.pop("batch_size"))
    sizes = {label: options.batch_size_from(size, "batch_size") for label, _, size in labelled}
    try:
        done = study(batch_size=sizes, **given)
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
