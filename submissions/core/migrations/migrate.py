"""Reads a checkpoint of format version 1 or 3."""

from collections.abc import Mapping
from typing import Any

from ...optim.paths import named_leaves
from ..checkpoint import Leaves, StateFormat, Stored, Weights, read_record, resumed_settings
from ..hyperparameters import HyperparameterError
from ..workload import Hyperparameters
from . import earlier_sprint, version_1


def migrate(
    version: int,
    leaves: Leaves,
    weights: Weights,
    today: StateFormat,
    hyperparameters: Hyperparameters,
    notes: Mapping[str, Any] | None,
) -> Stored:
    """Returns the state in today's layout. Version 3 differs from that only for sprint."""
    if version == 1:
        record, release = version_1.record(leaves, today, hyperparameters, notes)
    elif version == 3:
        record, release = read_record(leaves), "0.3"
    else:
        raise HyperparameterError(
            f"The checkpoint has format version {version}, which no release wrote. Resume it on "
            "the commit that wrote it."
        )
    is_sprint = earlier_sprint.is_sprint(today.settings)
    if is_sprint:
        params = named_leaves(today.config.layout.abstract_params)
        record = earlier_sprint.record(record, {x.path: x.value.shape for x in params})
    settings = resumed_settings(record, today, hyperparameters, warn=not is_sprint)
    if version == 1:
        leaves = version_1.leaves(leaves, settings, today.config)
    if is_sprint:
        settings = earlier_sprint.settings(settings, leaves, today.config.workload, release)
        leaves = earlier_sprint.leaves(leaves)
    return Stored(settings, record, leaves, weights)
