"""Selects configurations for several workloads by rank, since their metrics differ in scale."""

import bisect
import collections
import math
import statistics
from collections.abc import Sequence

from ..runner.plan.search_space import Choice, Configuration, SearchSpace
from .quasi_random import Result
from .ranges import BATCH_SIZE, identity

_COVER = 5  # The trials of a study under external tuning.

Table = Sequence[Sequence[Result]]  # Each workload's trials.


def candidates(space: SearchSpace, bests: Sequence[Configuration]) -> list[Configuration]:
    """Returns the configurations to try on every workload: each one's best, and their mean."""
    middle = [] if space.listed is not None or len(bests) == 1 else [_middle(space, bests)]
    return list(
        {identity(configuration): configuration for configuration in (*bests, *middle)}.values()
    )


def _middle(space: SearchSpace, configurations: Sequence[Configuration]) -> Configuration:
    middle = {}
    for hparam, axis in space.axes.items():
        values = [configuration[hparam] for configuration in configurations]
        if isinstance(axis, Choice):
            middle[hparam] = max(values, key=values.count)
        else:
            mean = statistics.geometric_mean if axis.log else statistics.fmean
            middle[hparam] = axis.rounded(mean(values))
    return middle


def _ranks(table: Table) -> tuple[dict[str, Configuration], dict[str, list[float]]]:
    """Returns the configurations by identity, and each one's rank on each workload.

    A rank is the fraction of the workload's trials that did better, or 1 without a result.
    """
    configurations = {
        identity(r.configuration): r.configuration for results in table for r in results
    }
    ranks: dict[str, list[float]] = collections.defaultdict(lambda: [1.0] * len(table))
    for column, results in enumerate(table):
        latest = {identity(result.configuration): result.rank for result in results}
        order = sorted(latest.values())
        for name, rank in latest.items():
            if math.isfinite(rank[1]):
                ranks[name][column] = bisect.bisect_left(order, rank) / len(order)
    return configurations, ranks


def best_for_all(table: Table) -> Configuration:
    """Returns the configuration of best mean rank, among those that finished most often."""
    configurations, ranks = _ranks(table)
    finishes = collections.Counter(
        identity(r.configuration) for rs in table for r in rs if not r.fraction_left
    )
    return configurations[min(ranks, key=lambda p: (-finishes[p], sum(ranks[p]), max(ranks[p])))]


def covering(table: Table, first: Configuration) -> list[Configuration]:
    """Returns up to five configurations, starting with `first`, that cover the workloads.

    All have the batch size of `first`. Each next one is that which most improves the workloads'
    best ranks. Once those can't improve, it improves their second best, and so on.
    """
    configurations, ranks = _ranks(table)
    chosen = [identity(first)]
    rest = [p for p in ranks if configurations[p].get(BATCH_SIZE) == first.get(BATCH_SIZE)]
    rest.remove(chosen[0])

    def cost(name: str) -> list[float]:
        by_workload = zip(*(ranks[p] for p in (*chosen, name)), strict=True)
        return [sum(kth) for kth in zip(*map(sorted, by_workload), strict=True)]

    while rest and len(chosen) < _COVER:
        chosen.append(rest.pop(rest.index(min(rest, key=cost))))
    return [configurations[name] for name in chosen]
