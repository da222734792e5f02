"""The record of what a trial began with: its resolved settings, its horizon and its roles."""

import dataclasses
import json
import re
from typing import Any, NamedTuple

from ..algorithm import Algorithm
from ..fields import HyperparameterError, fields_of
from ..hyperparameters import given_values
from ..roles import roles_by_path
from ..scalers import PRECISION_KEYS
from ..schedule import horizon_of
from ..settings import Settings
from ..workload import Hyperparameters, Params, Workload

# These suit the machine or the reader, so a resumed trial takes them if they are given.
_CHANGEABLE = ("sharding", "log_period", "diagnostics_period", "echo_limit", "echo_buffer")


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


def resumed_settings(
    begun: Record, today: Settings, asked: Asked, params: Params
) -> tuple[Settings, list[str]]:
    """Returns today's settings with the trial's own put back, and those changes in words."""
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
    # Overrides beyond those that were asked for come from the first batch's trace: no change.
    asked_roles = today.roles or ()
    keeps_roles = not pins and (settings.roles or ())[: len(asked_roles)] == asked_roles
    changed = (name for name in kept if name != "roles" or not keeps_roles)
    changes = [f"{name} is {kept[name]} and not {now[name]}" for name in changed]
    return dataclasses.replace(today, **kept), changes
