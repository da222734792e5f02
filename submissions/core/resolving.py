"""The trial: fills in the settings that follow from the horizon, weights and first batch."""

import dataclasses
import inspect
from typing import Any

import jax
import numpy as np

from ..optim.pretrained import is_fine_tuning
from ..precision.plan import make_plan
from ..precision.policy import Policy
from .algorithm import Algorithm
from .fields import HyperparameterError
from .gradients import Objective
from .hyperparameters import as_mapping, read_settings
from .output_layers import output_layers, trace_of
from .roles import overrides_for, roles_of, traced_heads
from .schedule import horizon_of
from .settings import Settings
from .workload import Batch, Hyperparameters, ModelState, Params, Workload


def first_settings(
    algorithm: Algorithm[Any],
    workload: Workload,
    hyperparameters: Hyperparameters,
    params: Params,
    model_state: ModelState,
    batch: Batch,
) -> Settings:
    """Returns what a trial takes its first step with. Shapes can stand in for the arrays."""
    given = read_settings(algorithm.settings, hyperparameters)
    settings = for_weights(for_workload(given, workload, hyperparameters), workload, params)
    return for_batch(settings, given, workload, params, model_state, batch)


def trial_settings(
    algorithm: Algorithm[Any], workload: Workload, hyperparameters: Hyperparameters
) -> Settings:
    """Returns the checked settings, with all that follows from the horizon filled in."""
    given = read_settings(algorithm.settings, hyperparameters)
    return for_workload(given, workload, hyperparameters)


def for_workload(given: Settings, workload: Workload, hyperparameters: Hyperparameters) -> Settings:
    settings = given.for_horizon(horizon_of(given, workload))
    if settings.dropout_rate is None or takes_dropout_rate(workload):
        return settings
    if (as_mapping(hyperparameters) or {}).get("dropout_rate"):
        raise HyperparameterError(
            f"dropout_rate is {settings.dropout_rate}, but the workload's model_fn has no such "
            "argument. Add the argument there, or remove the key."
        )
    return dataclasses.replace(settings, dropout_rate=None)


def for_weights(settings: Settings, workload: Workload, params: Params) -> Settings:
    """Fills in what follows from a trial's first weights. Mere shapes count as random weights."""

    def is_trained() -> bool:
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(params)):
            return False
        roles = roles_of(workload, params, settings.roles or ())
        return bool(jax.jit(lambda weights: is_fine_tuning(weights, roles))(params))

    return settings.for_start(is_trained)


def for_batch_size(settings: Settings, workload: Workload, size: int) -> Settings:
    """Fills in what follows from the epochs. Data of unknown length is read once."""
    examples = getattr(workload, "num_train_examples", None)
    epochs = size * horizon_of(settings, workload) / examples if examples else 1
    return settings.for_data(epochs, getattr(workload, "target_metric_name", "") == "accuracy")


def for_batch(
    settings: Settings,
    given: Settings,
    workload: Workload,
    params: Params,
    model_state: ModelState,
    batch: Batch,
) -> Settings:
    """Fills in what follows from a trial's first batch: the epochs, the heads and the cost."""
    targets = jax.tree.leaves(batch.get("targets"))
    settings = for_batch_size(settings, workload, sum(np.shape(targets[0])[:1]) if targets else 0)
    forward = trace_of(Objective(workload, settings), params, batch, model_state)
    if (heads := output_layers(forward, params, batch)) is not None:
        overrides = settings.roles or ()
        overrides += overrides_for(traced_heads(heads), workload, params, overrides)
        settings = dataclasses.replace(settings, roles=overrides or settings.roles)

    def multiply_adds() -> float:
        return sum(operation.flops for operation in make_plan(forward, Policy()).operations()) / 2

    horizon = horizon_of(settings, workload)
    roles = roles_of(workload, params, settings.roles or ())
    return dataclasses.replace(settings, **given.keys_by_cost(horizon, roles, multiply_adds))


def takes_dropout_rate(workload: Workload) -> bool:
    parameters = inspect.signature(workload.model_fn).parameters.values()
    return any(p.name == "dropout_rate" or p.kind is p.VAR_KEYWORD for p in parameters)
