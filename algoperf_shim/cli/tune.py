"""Usage: algoperf-shim tune [flags]

Searches a submission's hyperparameters with the baseline's procedure and budget, and writes the
best configurations for `study` and `export`. Run the same command again to continue.
"""

import logging
import shlex
from collections.abc import Iterable, Sequence

from absl import flags

from ..api.searching import TuneArguments, tune
from ..runner.plan.search_space import Point, Range, SearchSpace
from ..tuner.campaign import FIVE_POINTS, SHARED, TUNED, Campaign
from ..tuner.procedure import Result, edges
from ..tuner.ranges import identity, left_alone
from ..tuner.search import Finding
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
    _print_points(done.findings, done.shared)
    tuned, single, five = (
        shlex.quote(str(done.folder / name)) for name in (TUNED, SHARED, FIVE_POINTS)
    )
    for line in (
        f"\nEach workload's point:  algoperf-shim study --submissions={tuned}",
        f"The point for all:      algoperf-shim export {single} --tuning_ruleset=self ...",
        f"Up to five points:      --tuning_search_space={five}",
    ):
        output.print(line, soft_wrap=True)


def _announce(plan: Campaign) -> None:
    errors.print(f"Searching {_described(plan.space)}.", soft_wrap=True)
    if rest := left_alone(plan.submission, plan.space):
        errors.print(
            f"Not searched: {', '.join(rest)}. To search one, declare `search=` in its `setting`, "
            "or name it in a --tuning_search_space.",
            soft_wrap=True,
        )


def _described(space: SearchSpace) -> str:
    if space.listed is not None:
        return f"{len(space.listed)} listed point{'s' * (len(space.listed) > 1)}"
    return "; ".join(
        f"{key} from {shown(axis.low)} to {shown(axis.high)}"
        if isinstance(axis := space.axes[key], Range)
        else f"{key} among {', '.join(map(shown, axis.values))}"
        for key in space.varied
    )


def _print_points(findings: Sequence[Finding], shared: Point) -> None:
    def spelled(point: Point) -> str:
        return " ".join(f"{key}={_exactly(value)}" for key, value in point.items())

    def of_shared(finding: Finding) -> str | None:
        results = (*finding.searched, *finding.transferred)
        found = (r for r in results if identity(r.point) == identity(shared) and not r.undone)
        return next((shown(finding.search.value_of(result)) for result in found), None)

    print_table(
        "Final validation results, on the tuning seed",
        ["workload", "metric", "trials", "cut short", "best", "point for all"],
        (
            (
                f.search.name,
                f.search.objective.metric,
                len(f.searched),
                sum(result.undone > 0 for result in f.searched),
                shown(f.search.value_of(f.best)),
                of_shared(f),
            )
            for f in findings
        ),
    )
    output.print()
    for finding in findings:
        output.print(f"{finding.search.name}: {spelled(finding.best.point)}", soft_wrap=True)
        _warn_of_edges(f"on {finding.search.name}", finding.best.point, finding.searched)
    if len(findings) > 1:
        output.print(f"For all: {spelled(shared)}", soft_wrap=True)
        _warn_of_edges(
            "for all", shared, (r for f in findings for r in (*f.searched, *f.transferred))
        )


def _exactly(value: object) -> str:
    """Returns a value with eight digits, so that a β of 0.99999 is not shown as 1."""
    return f"{value:.8g}" if isinstance(value, float) else shown(value)


def _warn_of_edges(where: str, best: Point, results: Iterable[Result]) -> None:
    if found := edges(best, [result.point for result in results]):
        _LOG.warning(
            "The best point %s lies at an edge: it has the %s that was tried. A better one may lie "
            "beyond, so search further on that side.",
            where,
            " and the ".join(f"{side} {key}" for key, side in found),
        )
