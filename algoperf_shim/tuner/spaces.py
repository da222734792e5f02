"""Turns a request for a search into a checked search space."""

import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path

from submissions.core.hyperparameters import field_name, is_number

from .. import spec
from ..errors import ShimError
from ..runner.plan.loading import LoadedSubmission
from ..runner.plan.options import Options
from ..runner.plan.run_configs import resolved_for
from ..runner.plan.search_space import (
    Choice,
    Configuration,
    SearchSpace,
    check_hparam_names,
    overridden,
)
from ..runner.plan.tuning import adapt_to_workload
from . import ranges
from .quasi_random import GLOBAL_TRIALS, LOCAL_TRIALS, MAX_SEARCH_TRIALS, TRIAL_FRACTION
from .ranges import Axis
from .search import Method, hparams_of

# The defaults are meant for long runs, and would give a short one only a few steps of warm-up.
_FIRST_WARMUP = 0.05


@dataclasses.dataclass(frozen=True)
class Request:
    """A request says how to search, before the search space is known.

    Attributes:
        step_fractions: The trials' lengths, as ascending fractions of the step hint.
        by_loss: Whether the validation loss decides, and not the workload's metric.
        more_axes: Further axes, which are added to the ranges around a submission's defaults.
    """

    method: Method = "quasi_random"
    batch_sizes: Sequence[int] = ()
    grid: bool = False
    num_tuning_trials: int | None = None
    stop_early: bool = True
    step_fractions: Sequence[float] = (TRIAL_FRACTION,)
    num_seeds: int = 1
    by_loss: bool = False
    more_axes: dict[str, Axis] = dataclasses.field(default_factory=dict)

    def budgets_on(self, workload: spec.Workload) -> list[int]:
        """Returns each trial length in steps, rounding only the first down to keep the ratios."""
        first = max(int(self.step_fractions[0] * workload.step_hint), 1)
        return [
            round(first * fraction / self.step_fractions[0]) for fraction in self.step_fractions
        ]


def checked_space(
    request: Request,
    options: Options,
    start: Configuration,
    submission: LoadedSubmission,
    workloads: Sequence[spec.Workload],
) -> SearchSpace:
    """Returns the search space for a request, after checking a sample of its configurations.

    `start` has the values of the hyperparameters that the space does not name.
    """
    check_hparam_names(options.hparams, "--hparam")
    own = submission.field_names
    path = Path(options.tuning_search_space) if options.tuning_search_space else None
    if request.grid or submission.definition is None:
        path = path or submission.search_space
    if request.grid and request.num_tuning_trials:
        raise ShimError("--grid tries every combination. Remove it, or --num_tuning_trials.")
    content: list[Configuration] | dict[str, Axis]
    if path:
        hparam_names = {"dropout_rate": 0, "label_smoothing": 0}
        taken = [
            adapt_to_workload(hparam_names, options, submission, workload) or {}
            for workload in workloads
        ]
        left_out = [
            hparam
            for hparam in hparam_names
            if any(hparam not in configuration for configuration in taken)
        ]
        content = ranges.from_file(path.expanduser(), left_out)
    elif submission.definition is not None:
        steps = statistics.median_low(request.budgets_on(x)[0] for x in workloads)
        typical = next(x for x in workloads if request.budgets_on(x)[0] == steps)
        content = request.more_axes | ranges.around_defaults(submission, typical, steps, start)
    else:
        raise ShimError(
            f"{submission.name} is not built on `Submission`, so its defaults are not known. Pass "
            "--tuning_search_space=FILE."
        )
    if isinstance(content, list):
        content = [overridden(start, configuration, own) for configuration in content]
    else:
        content = overridden(
            {hparam: Choice([value]) for hparam, value in start.items()}, content, own
        )
    budget = request.num_tuning_trials or GLOBAL_TRIALS + LOCAL_TRIALS
    space = ranges.space_of(
        content, options.hparams, request.batch_sizes, request.grid, budget, own
    )
    sample = ([(n + 0.5) / MAX_SEARCH_TRIALS] * len(space.varied) for n in range(MAX_SEARCH_TRIALS))
    source = str(path or "The default ranges")
    if options.hparams:
        source += " with --hparam"
    for configuration in space.listed or map(space.at, sample):
        submission.check(hparams_of(configuration), source)
        for workload in workloads:
            adapt_to_workload(configuration, options, submission, workload)
    return space


def defaults_in(
    space: SearchSpace,
    submission: LoadedSubmission,
    start: Configuration,
    workload: spec.Workload,
    total_steps: int,
) -> Configuration:
    """Returns the configuration from which coordinate descent starts.

    Each hyperparameter has the submission's default if the space allows it, and else the middle of
    its range.
    """
    if space.listed is not None:
        return space.listed[0]
    configuration = space.at([0.5] * len(space.varied))
    settings = submission.check(start, "The tuned configuration")
    defaults = vars(resolved_for(settings, workload, total_steps)) if settings else {}
    for hparam in space.varied:
        axis = space.axes[hparam]
        name = field_name(hparam, submission.field_names)
        value = defaults.get(name)
        if hparam == "warmup_factor" and not start:
            value = _FIRST_WARMUP
        if is_number(value) and hparam == f"one_minus_{name}":
            value = 1 - value
        if isinstance(axis, Choice):
            configuration[hparam] = (
                value if value is not None and value in axis.values else axis.values[0]
            )
        elif is_number(value) and axis.floor <= value <= axis.ceiling and (value or not axis.log):
            configuration[hparam] = float(f"{value:.3g}")
    return configuration
