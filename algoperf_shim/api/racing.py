"""The function that compares optimizers by their final losses at several budgets: `race`."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY

from ..declaring import PathLike, option, takes
from ..errors import ShimError
from ..rivals import RIVALS
from ..runner.launch.subjects import load_workloads
from ..runner.plan.accepting import Submissions, Workloads, several
from ..runner.plan.options import MOST_TRIALS, Options
from ..runner.plan.run_configs import check_labels_exist, run_configs_of, without_labels
from ..runner.plan.settings_files import TUNING_SEED
from ..tuner import protocol
from ..tuner.quasi_random import MAX_SEARCH_TRIALS
from .race_result import Race, race_of
from .running import SUBMISSIONS, WORKLOADS, LaunchedOptions

_USUAL_BASELINE = "muon"


@dataclasses.dataclass
class RaceArguments(LaunchedOptions):
    """These are the arguments of `race`."""

    submissions: Submissions = option((), SUBMISSIONS, flag=False)
    workloads: Workloads = option(protocol.QUICK_WORKLOADS, WORKLOADS)
    _: KW_ONLY
    experiment_dir: PathLike = "experiments/race"
    rivals: Submissions = option(
        RIVALS,
        "Race against these tuned rivals. The default ones are already measured on the workloads "
        "of official_nine and one_pass, and are tuned here on any other.",
    )
    measure_rivals: bool = option(
        False, "Tune and run the rivals here, even where their results come with the package."
    )
    baseline: str | None = option(
        None, "Show the speed-ups over this entry. The default is muon, if that races."
    )
    untuned: Sequence[str] = option(
        (), "Run the entries with these labels untuned, with a schedule for each budget."
    )
    anytime: Sequence[str] = option(
        (), "Run the entries with these labels untuned and once, and evaluate at each budget."
    )
    budgets: Sequence[float] = option(
        protocol.BUDGETS, "Compare at three or more budgets, as fractions of the step hint."
    )
    num_seeds: int = option(
        protocol.NUM_SEEDS, "Run each winner on so many fresh seeds.", at_least=2, at_most=100
    )
    num_tuning_trials: int = option(
        MAX_SEARCH_TRIALS,
        "Limit each entry's search at one budget to so many trials.",
        above=0,
        at_most=MOST_TRIALS,
    )


@takes(RaceArguments)
def race(given: RaceArguments) -> Race:
    """Tunes each entry with equal effort at several budgets, and compares their final losses.

    A speed-up is the ratio of the budgets, in examples, at which two entries end with the same
    validation loss. The result has a row for each entry, rival and workload.
    """
    budgets = sorted(given.budgets)
    is_spread = all(isinstance(x, int | float) for x in budgets) and len(budgets) >= 3
    if not (is_spread and all(0 < a < b < 10**6 for a, b in itertools.pairwise(budgets))):
        raise ShimError(
            f"budgets is {given.budgets!r}. Give three or more different numbers above 0."
        )
    seeds = range(given.rng_seed or 0, (given.rng_seed or 0) + given.num_seeds)
    if TUNING_SEED in seeds:
        raise ShimError(f"The searches use the seed {TUNING_SEED}. Choose another --rng_seed.")

    own = run_configs_of(given.submissions, {}, {})
    rivals = {k: x for k, x in run_configs_of(given.rivals, {}, {}).items() if k not in own}
    run_configs = run_configs_of(own | rivals, given.hparams, {})
    if not run_configs:
        raise ShimError("There is nothing to race. Name a submission, or some rivals.")
    untuned, anytime = ([label for _, label in several(x)] for x in (given.untuned, given.anytime))
    baseline = given.baseline or (
        _USUAL_BASELINE if _USUAL_BASELINE in run_configs else [*run_configs][-1]
    )
    check_labels_exist([*untuned, *anytime, baseline], run_configs)
    for label in set(untuned) & set(anytime):
        raise ShimError(
            f"{label} is both untuned and anytime. To race it both ways, enter it again under "
            "another label, as in LABEL=NAME."
        )
    modes: dict[str, protocol.Mode] = dict.fromkeys(run_configs, "tuned")
    modes |= dict.fromkeys(untuned, "untuned")
    modes |= dict.fromkeys(anytime, "anytime")

    runner = given.runner(given.root)
    envelopes = protocol.measure(
        entries=[protocol.Entry(label, run_configs[label], modes[label]) for label in run_configs],
        workloads=load_workloads(given.workloads, given.data_dir),
        rules=protocol.Rules(budgets, list(seeds), given.num_tuning_trials),
        shared=Options.of(given, hparams=without_labels(given.hparams), num_tuning_trials=None),
        root=given.root,
        runner=runner,
        reuse_rivals=not given.measure_rivals,
    )
    return race_of(envelopes, baseline, given.root)
