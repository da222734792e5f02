"""Finds each parameter's role, with the workload's hints and the hyperparameter `roles`."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...optim.finder import FindHeads, roles_with_hints
from ...optim.heads import Heads, likely_heads
from ...optim.parameter_info import ParameterInfo
from ...optim.paths import Names, named_leaves
from ...optim.role import Roles, parse_role
from ..hyperparameters import HyperparameterError
from ..settings import RoleOverrides
from ..workload import Params, Workload


def roles_of(
    workload: Workload,
    params: Params,
    overrides: RoleOverrides = (),
    find_heads: FindHeads | None = None,
) -> Roles:
    """Returns a `Role` for each leaf.

    The workload is asked only for its types, any `roles` of its own and, without `find_heads`, its
    output layer.
    """
    own = getattr(workload, "roles", None)
    pairs = [*(own.items() if isinstance(own, Mapping) else ()), *overrides]
    is_output = functools.partial(is_output_layer, workload)
    find_heads = find_heads or functools.partial(likely_heads, is_output=is_output)
    try:
        return roles_with_hints(params, pairs, types_of(workload), find_heads)
    except ValueError as error:
        raise HyperparameterError(f"In `roles`, {error}.") from None


def roles_by_path(
    workload: Workload,
    params: Params,
    overrides: RoleOverrides,
    find_heads: FindHeads | None = None,
) -> dict[str, str]:
    """Returns each parameter's role as an override would spell it."""
    return spelled_by_path(roles_of(workload, params, overrides, find_heads))


def spelled_by_path(roles: Roles) -> dict[str, str]:
    """Returns each of these roles as an override would spell it."""
    return {leaf.path: leaf.value.spelled for leaf in named_leaves(roles)}


def pinning_overrides(
    wanted: Mapping[str, str], workload: Workload, params: Params, overrides: RoleOverrides
) -> RoleOverrides:
    """Returns what to add to `overrides`, so that the parameters have the wanted roles."""
    found = roles_by_path(workload, params, overrides).items()
    return tuple((f"/{path}", wanted[path]) for path, x in found if wanted.get(path, x) != x)


def overrides_for(
    find_heads: FindHeads, workload: Workload, params: Params, overrides: RoleOverrides
) -> RoleOverrides:
    """Returns what to add to `overrides`, so that the heads are those which `find_heads` finds."""
    wanted = roles_by_path(workload, params, overrides, find_heads)
    return pinning_overrides(wanted, workload, params, overrides)


def traced_heads(paths: Collection[str]) -> FindHeads:
    """Returns a `FindHeads` that picks the paths which the forward pass's trace has shown."""

    def find(matrices: Sequence[ParameterInfo], _masked: Sequence[Names]) -> Heads:
        return {param for param in matrices if param.leaf.path in paths}, "the forward pass"

    return find


def is_output_layer(workload: Any, name: str) -> bool:
    """Returns whether the workload calls the layer of this name its output layer."""
    try:
        return bool(workload.is_output_params(name))
    except (AttributeError, NotImplementedError):  # The official language model raises the latter.
        return False


def parse_overrides(value: object) -> RoleOverrides:
    """Reads the value of `roles`: a mapping, or the pairs that this function made of one."""
    pairs = list(value.items()) if hasattr(value, "items") else value
    is_list = isinstance(pairs, Sequence) and not isinstance(pairs, str)
    if not (is_list and all(isinstance(p, (tuple, list)) and len(p) == 2 for p in pairs)):  # type: ignore[attr-defined]
        raise ValueError('it must map paths to roles, as in {"decoder/out/kernel": "head"}')
    overrides = tuple((str(path), str(role)) for path, role in pairs)  # type: ignore[attr-defined]
    for _, role in overrides:
        parse_role(role)
    return overrides


def types_of(workload: Any) -> dict[Names, str]:
    """Returns the names of the parameters' types, by path. The official keys are lower-cased."""
    try:
        typed = named_leaves(workload.model_params_types)
    except (AttributeError, ValueError):
        return {}
    return {tuple(map(str.lower, x.names)): getattr(x.value, "name", "") for x in typed}
