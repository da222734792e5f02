"""Usage: algoperf-shim study [flags]

Runs submissions × workloads × studies × trials into the official layout, ready for `score` and
`report`. Run the same command again to continue: finished trials are kept.
"""

import collections
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from ..errors import ShimError
from ..runner.entrants import BASELINE, entrants_of
from ..runner.study import plan
from . import launching, options
from .console import errors, output, print_table

_OFFICIAL_TRIALS = 5


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_list(
        "submissions",
        [BASELINE, "nadamw"],
        f"The submissions: names, .py files, settings files, all or {BASELINE}. LABEL=NAME "
        "renames one.",
        values,
    )
    options.define_workloads(values)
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
    options.define_data_dir(values)
    flags.DEFINE_integer(
        "num_studies",
        3,
        "How often to repeat everything, each time with another seed.",
        1,
        1000,
        values,
    )
    options.define_count(
        values,
        "num_tuning_trials",
        "The number of trials in a study under external tuning. The default is 5.",
        1,
        options.MAX_TRIALS,
    )
    flags.DEFINE_integer(
        "rng_seed", 0, "The first study's seed. Each later study adds 1.", 0, 2**31, values
    )
    flags.DEFINE_float(
        "max_steps_factor", 1, "End trials at this multiple of the step hint.", 0, 1e6, values
    )
    options.define_count(
        values, "max_global_steps", "End trials at this step, in place of --max_steps_factor."
    )
    options.define_eval_period(values)
    flags.DEFINE_string("experiment_dir", "experiments/study", "The study's folder.", values)
    launching.define_flags(values)


def main(values: flags.FlagValues, arguments: Sequence[str]) -> int:
    options.refuse_arguments(arguments)
    given = options.options_of(values)
    root = Path(given["experiment_dir"]).expanduser()
    run = launching.runner_from(given, root)
    if given["tuning_ruleset"] == "external":
        given["num_tuning_trials"] = given["num_tuning_trials"] or _OFFICIAL_TRIALS
    labelled = (item.rpartition(":") for item in given.pop("batch_size"))
    sizes = {label: options.batch_size_from(size, "batch_size") for label, _, size in labelled}
    entrants = entrants_of(given.pop("submissions"), given.pop("hparams"), sizes)
    workloads, count, factor = map(given.pop, ("workloads", "num_studies", "max_steps_factor"))
    tasks = plan(entrants, workloads, count, factor, given)
    if not tasks:
        raise ShimError("There is nothing to run. Name at least one submission and one workload.")
    refusals = run(tasks)

    endings: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for task in tasks:
        endings[task.folder.parts[-3]].update(o.ending for o in task.outcomes().values())
    kinds = list(dict.fromkeys(kind for counts in endings.values() for kind in counts))
    print_table(
        "Trials", ["submission", *kinds], ([s, *(n[k] for k in kinds)] for s, n in endings.items())
    )
    output.print(f"\nLogs: {root}. Next: `algoperf-shim score` or `report` on it.", soft_wrap=True)
    for refusal in refusals:
        errors.print(f"Error: {refusal}", style="red", soft_wrap=True)
    return 1 if refusals else 0
