"""The trial: fills in the settings that follow from the horizon, weights and first batch."""

import dataclasses
import inspect
from typing import Any

import jax

from ..optim.fine_tuning import evidence_of
from .algorithm import Algorithm
from .fields import HyperparameterError
from .gradients import Objective
from .hyperparameters import as_mapping, read_settings
from .layout import layout_of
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
    settings = for_weights(trial_settings(algorithm, workload, hyperparameters), workload, params)
    return for_batch(settings, workload, params, model_state, batch)


def trial_settings(
    algorithm: Algorithm[Any], workload: Workload, hyperparameters: Hyperparameters
) -> Settings:
    """Returns the checked settings, with all that follows from the horizon filled in."""
    given = read_settings(algorithm.settings, hyperparameters)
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
        replicated = layout_of("replicated", params).replicated
        read = jax.jit(lambda weights: evidence_of(weights, roles), out_shardings=replicated)
        return bool(jax.device_get(read(params)).shows_training())

    return settings.for_start(is_trained)


def for_batch(
    settings: Settings, workload: Workload, params: Params, model_state: ModelState, batch: Batch
) -> Settings:
    """Adds the roles of the output layers, which a trace on the trial's first batch shows."""
    forward = trace_of(Objective(workload, settings), params, batch, model_state)
    if (heads := output_layers(forward, params, batch)) is None:
        return settings
    overrides = settings.roles or ()
    overrides += overrides_for(traced_heads(heads), workload, params, overrides)
    return dataclasses.replace(settings, roles=overrides or settings.roles)


def takes_dropout_rate(workload: Workload) -> bool:
    parameters = inspect.signature(workload.model_fn).parameters.values()
    return any(p.name == "dropout_rate" or p.kind is p.VAR_KEYWORD for p in parameters)
