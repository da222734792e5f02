"""The record of what a trial began with: its resolved settings, its horizon and its roles."""

import dataclasses
import json
import logging
import math
import re
from typing import Any, NamedTuple

import jax

from ..algorithm import Algorithm
from ..fields import HyperparameterError, fields_of
from ..hyperparameters import given_values
from ..roles import roles_by_path, roles_of
from ..scalers import PRECISION_KEYS
from ..schedule import horizon_of
from ..settings import Settings
from ..workload import Hyperparameters, Params, Workload

# These suit the machine or the reader, so a resumed trial takes them if they are given.
_CHANGEABLE = ("sharding", "log_period", "diagnostics_period", "echo_limit", "echo_buffer")
_LOG = logging.getLogger(__name__)


class Asked(NamedTuple):
    """What the runner has asked for this time."""

    algorithm: Algorithm[Any]
    workload: Workload
    hyperparameters: Hyperparameters


class Record(NamedTuple):
    settings: dict[str, Any]  # As JSON has them.
    horizon: int
    roles: dict[str, str]


def record_of(settings: Settings, workload: Workload, params: Params) -> Record:
    def described(value: object) -> object:  # It can be compared, though not read back.
        return {"repr": re.sub(" at 0x[0-9a-f]+", "", repr(value))}

    values = {name: getattr(settings, name) for name in fields_of(type(settings))}
    values["loss_scale"] = settings.loss_scale and _loss_scale(settings.loss_scale)
    roles = roles_by_path(workload, params, settings.roles or ())
    plain = json.loads(json.dumps(values, default=described))
    return Record(plain, horizon_of(settings, workload), roles)


def _loss_scale(scale: Any) -> object:
    return getattr(scale, "fixed_scale", None) or dataclasses.asdict(scale)


def resumed_settings(begun: Record, today: Settings, asked: Asked, params: Params) -> Settings:
    """Returns today's settings with those put back that the trial began with."""
    workload, fields = asked.workload, fields_of(type(today))
    given = given_values(type(today), asked.hyperparameters)
    changeable = given.keys() & _CHANGEABLE
    changeable |= set(PRECISION_KEYS if given.keys() & PRECISION_KEYS else ())
    now, kept = record_of(today, workload, params).settings, dict[str, Any]()
    for name in sorted(now.keys() & begun.settings.keys() - changeable):
        if (value := begun.settings[name]) != now[name]:
            try:
                as_tuple = isinstance(value, list) and isinstance(getattr(today, name), tuple)
                kept[name] = fields[name].read(tuple(value) if as_tuple else value)
            except ValueError as error:
                raise HyperparameterError(
                    f"The checkpoint began with {name} = {value}, which can't be put back: "
                    f"{error}. Give the key that value, or start a new trial."
                ) from None
    settings = dataclasses.replace(today, **kept)
    if horizon_of(settings, workload) != begun.horizon:
        kept["step_hint_factor"] = (begun.horizon + 0.5) / workload.step_hint
    roles = roles_by_path(workload, params, settings.roles or ()).items()
    if pins := [(f"/{p}", begun.roles[p]) for p, role in roles if begun.roles.get(p, role) != role]:
        kept["roles"] = (*(settings.roles or ()), *pins)
    unknown = _left_to_a_batch(today, type(today)(**given), workload, params)
    asked_roles = today.roles or ()
    if not pins and (settings.roles or ())[: len(asked_roles)] == asked_roles:
        unknown.add("roles")  # The first batch's trace may have added overrides to those.
    changed = [name for name in kept if name not in unknown]
    if changed and jax.process_index() == 0:
        changes = (f"{name} is {kept[name]} and not {now[name]}" for name in changed)
        _LOG.warning("The trial keeps the settings that it began with: %s.", "; ".join(changes))
    return dataclasses.replace(today, **kept)


def _left_to_a_batch(
    today: Settings, given: Settings, workload: Workload, params: Params
) -> set[str]:
    """The keys that only a first batch would show. The record's values are no change of those."""
    filled, roles = today.for_data(1, False), roles_of(workload, params, today.roles or ())
    by_cost = given.keys_by_cost(horizon_of(today, workload), roles, lambda: math.inf)
    return {*by_cost, *(k for k, value in vars(today).items() if getattr(filled, k) is not value)}
