"""Usage: algoperf-shim tune [flags]

Searches a submission's hyperparameters with the baseline's procedure and budget, and writes the
best configurations for `study` and `export`. Run the same command again to continue.
"""

import logging
import shlex
from collections.abc import Iterable, Sequence

from absl import flags

from ..api.searching import TuneArguments, tune
from ..runner.plan.search_space import Configuration, Range, SearchSpace
from ..tuner.quasi_random import Result, edges
from ..tuner.ranges import identity, not_searched
from ..tuner.search import SearchResult
from ..tuner.sweep import FIVE_CONFIGURATIONS, SHARED, TUNED, Sweep
from . import options
from .console import errors, output, print_table, shown

_LOG = logging.getLogger(__name__)


def define_flags(values: flags.FlagValues) -> None:
    """Defines the flags of `tune`."""
    options.define(values, TuneArguments)


def main(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Runs `tune`, and prints its result."""
    options.refuse_arguments(arguments)
    done = tune(on_plan=_announce, **options.launched(values, TuneArguments))
    _print_configurations(done.findings, done.shared)
    tuned, single, five = (
        shlex.quote(str(done.folder / name)) for name in (TUNED, SHARED, FIVE_CONFIGURATIONS)
    )
    for line in (
        f"\nEach workload's configuration:  algoperf-shim study --submissions={tuned}",
        f"The configuration for all:      algoperf-shim export {single} --tuning_ruleset=self ...",
        f"Up to five configurations:      --tuning_search_space={five}",
    ):
        output.print(line, soft_wrap=True)


def _announce(plan: Sweep) -> None:
    errors.print(f"Searching {_described(plan.space)}.", soft_wrap=True)
    if rest := not_searched(plan.submission, plan.space):
        errors.print(
            f"Not searched: {', '.join(rest)}. To search one, declare `search=` in its `setting`, "
            "or name it in a --tuning_search_space.",
            soft_wrap=True,
        )


def _described(space: SearchSpace) -> str:
    if space.listed is not None:
        return f"{len(space.listed)} listed configuration{'s' * (len(space.listed) > 1)}"
    return "; ".join(
        f"{hparam} from {shown(axis.low)} to {shown(axis.high)}"
        if isinstance(axis := space.axes[hparam], Range)
        else f"{hparam} among {', '.join(map(shown, axis.values))}"
        for hparam in space.varied
    )


def _print_configurations(findings: Sequence[SearchResult], shared: Configuration) -> None:
    def spelled(configuration: Configuration) -> str:
        return " ".join(f"{hparam}={_exactly(value)}" for hparam, value in configuration.items())

    def of_shared(search_result: SearchResult) -> str | None:
        results = (*search_result.searched, *search_result.transferred)
        found = (
            r
            for r in results
            if identity(r.configuration) == identity(shared) and not r.fraction_left
        )
        return next((shown(search_result.search.value_of(result)) for result in found), None)

    print_table(
        "Final validation results, on the tuning seed",
        ["workload", "metric", "trials", "cut short", "best", "configuration for all"],
        (
            (
                f.search.name,
                f.search.objective.metric,
                len(f.searched),
                sum(result.fraction_left > 0 for result in f.searched),
                shown(f.search.value_of(f.best)),
                of_shared(f),
            )
            for f in findings
        ),
    )
    output.print()
    for search_result in findings:
        output.print(
            f"{search_result.search.name}: {spelled(search_result.best.configuration)}",
            soft_wrap=True,
        )
        _warn_of_edges(
            f"on {search_result.search.name}",
            search_result.best.configuration,
            search_result.searched,
        )
    if len(findings) > 1:
        output.print(f"For all: {spelled(shared)}", soft_wrap=True)
        _warn_of_edges(
            "for all", shared, (r for f in findings for r in (*f.searched, *f.transferred))
        )


def _exactly(value: object) -> str:
    """Returns a value with eight digits, so that a β of 0.99999 is not shown as 1."""
    return f"{value:.8g}" if isinstance(value, float) else shown(value)


def _warn_of_edges(where: str, best: Configuration, results: Iterable[Result]) -> None:
    if found := edges(best, [result.configuration for result in results]):
        _LOG.warning(
            "The best configuration %s lies at an edge: it has the %s that was tried. A better one "
            "may lie beyond, so search further on that side.",
            where,
            " and the ".join(f"{side} {hparam}" for hparam, side in found),
        )
