"""Authoring: what each parameter is for, with the hints that a workload and the key can give."""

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

    def is_output(name: str) -> bool:
        try:
            return bool(workload.is_output_params(name))
        except (AttributeError, NotImplementedError):
            return False

    own = getattr(workload, "roles", None)
    pairs = [*(own.items() if isinstance(own, Mapping) else ()), *overrides]
    try:
        return roles_with_hints(params, pairs, types_of(workload), is_output)
    except ValueError as error:
        raise HyperparameterError(f"In `roles`, {error}.") from None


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
