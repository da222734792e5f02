"""Finds the hyperparameters that differ between trials, and each configuration's result."""

import collections
import json
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ..files import JsonObject
from .logs import Logs, Trial

BATCH_SIZE = "batch_size"


class Result(NamedTuple):
    """A configuration's result holds the medians over its trials, with infinity for a miss."""

    configuration: JsonObject
    to_target: float
    shortfall: float  # How far the best value is on the wrong side of the target, or else of 0.
    pruned: bool = False  # Its trials were ended early, so it might have done better.


class Search(NamedTuple):
    """A search holds a submission's varied hyperparameters and each configuration's result."""

    hparam_names: list[str]
    results: list[Result]  # The best is first.


def configuration_of(logs: Logs, trial: Trial) -> JsonObject:
    """Returns a trial's hyperparameters, and its batch size if our runner recorded one."""
    size = logs.read_json(trial.folder / "flags_0.json").get(BATCH_SIZE)
    recorded = {BATCH_SIZE: size} if isinstance(size, int) else {}
    return recorded | logs.read_json(trial.folder / "hparams.json")


def searches(logs: Logs, trials: Sequence[Trial], by: str) -> tuple[dict[str, Search], str]:
    """Returns the search of each submission whose trials differ, and the unit of the results.

    Steps of different sizes can't be compared, so with a swept batch size they become examples.
    """
    groups: dict[str, dict[str, list[Trial]]] = collections.defaultdict(dict)
    configurations = {}
    for trial in trials:
        configuration = configuration_of(logs, trial)
        configurations[identity := _identity(configuration)] = configuration
        groups[trial.submission].setdefault(identity, []).append(trial)
    tuned = {
        name: hparam_names
        for name, found in groups.items()
        if (hparam_names := _varied([configurations[i] for i in found]))
    }
    in_examples = (
        by == "steps"
        and any(BATCH_SIZE in hparam_names for hparam_names in tuned.values())
        and all(
            isinstance(configurations[i].get(BATCH_SIZE), int)
            for name in tuned
            for i in groups[name]
        )
    )

    def result(configuration: JsonObject, own_trials: list[Trial]) -> Result:
        needed = statistics.median(trial.to_target(by) for trial in own_trials)
        size = configuration[BATCH_SIZE] if in_examples else 1
        shortfall = statistics.median(map(_shortfall, own_trials))
        return Result(
            configuration, needed * size, shortfall, all(map(Trial.was_pruned, own_trials))
        )

    found = {
        name: Search(
            hparam_names,
            sorted(
                (result(configurations[i], t) for i, t in groups[name].items()), key=lambda r: r[1:]
            ),
        )
        for name, hparam_names in tuned.items()
    }
    return found, "examples" if in_examples else "steps" if by == "steps" else "seconds"


def _identity(value: object) -> str:
    """Returns a text by which to compare JSON values: 0 equals 0.0, and true differs from 1."""
    return repr(json.loads(json.dumps(value, sort_keys=True), parse_int=float))


def _varied(configurations: list[JsonObject]) -> list[str]:
    hparam_names = sorted({hparam for configuration in configurations for hparam in configuration})
    return [
        hparam
        for hparam in hparam_names
        if len({_identity(configuration.get(hparam)) for configuration in configurations}) > 1
    ]


def _shortfall(trial: Trial) -> float:
    """Returns a trial's shortfall, or infinity if it diverged first or has no result."""
    best = trial.best_value()
    if math.isnan(best) or (trial.diverged() and trial.hit() is None):
        return math.inf
    return trial.target.shortfall(best)
