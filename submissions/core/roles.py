"""Authoring: what each parameter is for, with the hints that a workload and the key can give."""

import functools
from collections.abc import Mapping, Sequence

from ..optim.finder import roles_with_hints
from ..optim.paths import Names, named_leaves
from ..optim.role import Roles, parse_role
from .fields import HyperparameterError
from .workload import Params, Workload

RoleOverrides = tuple[tuple[str, str], ...]  # Pairs of a path and a role. A later one wins.


def roles_of(workload: Workload, params: Params, overrides: RoleOverrides = ()) -> Roles:
    """Returns a `Role` for each leaf.

    The workload is asked only for its types, its output layer and any `roles` of its own.
    """
    own = getattr(workload, "roles", None)
    pairs = [*(own.items() if isinstance(own, Mapping) else ()), *overrides]
    is_output = functools.partial(is_output_layer, workload)
    try:
        return roles_with_hints(params, pairs, types_of(workload), is_output)
    except ValueError as error:
        raise HyperparameterError(f"In `roles`, {error}.") from None


def roles_by_path(workload: Workload, params: Params, overrides: RoleOverrides) -> dict[str, str]:
    """Returns the roles as overrides spell them."""
    roles = named_leaves(roles_of(workload, params, overrides))
    return {x.path: x.value.spelled for x in roles}


def is_output_layer(workload: Workload, name: str) -> bool:
    try:
        return bool(workload.is_output_params(name))
    except (AttributeError, NotImplementedError):  # As the official language model's raises.
        return False


def parse_overrides(value: object) -> RoleOverrides | None:
    """Reads the key `roles`: a mapping, or the pairs that this function made of one."""
    if value is None:
        return None
    pairs = list(value.items()) if hasattr(value, "items") else value
    is_list = isinstance(pairs, Sequence) and not isinstance(pairs, str)
    if not (is_list and all(isinstance(p, (tuple, list)) and len(p) == 2 for p in pairs)):  # type: ignore[attr-defined]
        raise ValueError('it must map paths to roles, as in {"decoder/out/kernel": "head"}')
    overrides = tuple((str(path), str(role)) for path, role in pairs)  # type: ignore[attr-defined]
    for _, role in overrides:
        parse_role(role)
    return overrides


def types_of(workload: Workload) -> dict[Names, str]:
    """Returns the names of the parameters' types, by path. The official keys are lower-cased."""
    try:
        typed = named_leaves(workload.model_params_types)
    except (AttributeError, ValueError):
        return {}
    return {tuple(map(str.lower, x.names)): getattr(x.value, "name", "") for x in typed}
