"""Makes a chain work in any loop: on any tree, in any container, on any mesh."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from . import placement
from .finder import find_roles
from .loop_state import MIRRORS, Groups, OptimizerState, Packing, first_state, groups_of, next_state
from .paths import by_path, is_weight, named_leaves, with_values
from .role import Role, fits, parse_role
from .trees import Flat, Params, Updates, as_float, refuse_complex

Overrides = Mapping[str, str] | None
Build = Callable[..., optax.GradientTransformation]


class _Plan(NamedTuple):
    """All that a compile depends on, besides the arrays."""

    build: Build
    keys: tuple[tuple[str, Any], ...]
    roles: tuple[tuple[str, Role], ...]

    def chain(self, numbers: Flat) -> optax.GradientTransformation:
        return self.build(dict(self.roles), **dict(self.keys), **numbers)


def _start(plan: _Plan, numbers: Flat, weights: Flat) -> Groups:
    state = plan.chain(numbers).init(weights)
    return Packing(state, dict(plan.roles)).packed(state)


@functools.partial(jax.jit, static_argnums=0)  # A loop without `jit` then compiles only once.
def _step(
    plan: _Plan, numbers: Flat, grads: Flat, groups: Groups, weights: Flat
) -> tuple[Flat, Groups]:
    chain = plan.chain(numbers)
    packing = Packing(jax.eval_shape(chain.init, weights), dict(plan.roles))
    updates, state = chain.update(grads, packing.unpacked(groups), weights)
    return jax.tree.map(placement.beside, (updates, packing.packed(state)), (weights, groups))


def for_any_loop(
    build: Build, keys: Mapping[str, Any], overrides: Overrides, per_device: bool
) -> optax.GradientTransformationExtraArgs:
    """Wraps `build(roles, **keys)`, which gets the keys that are arrays as float32.

    The chain sees a dict from paths to weights, so neither order nor containers matter to it.
    """
    numbers = {
        k: as_float(keys[k]) for k, x in keys.items() if isinstance(x, jax.Array | np.ndarray)
    }
    plain = tuple((name, value) for name, value in keys.items() if name not in numbers)
    last: list[OptimizerState] = []

    def init(params: Params) -> OptimizerState:
        if type(params).__name__ == "_ParamsPlaceholder":  # From `optax.tree_map_params`.
            return _outline(params, last)
        weights = by_path(params)
        trained = jax.tree.map(lambda x: x if is_weight(x) else None, params)
        refuse_complex(trained, "this optimizer")
        if not per_device:
            placement.refuse_pieces(weights)
        found = find_roles(trained, overrides)
        roles = {f"/{leaf.path}": leaf.value for leaf in named_leaves(found)}
        start = functools.partial(_start, _Plan(build, plain, tuple(roles.items())))
        groups = placement.initialized(start, numbers, weights)
        state = first_state(groups, params, roles)
        last[:] = [jax.tree.map(lambda _: 0, state)]
        return state

    def update(
        grads: Updates, state: OptimizerState, params: Params | None = None, **_: object
    ) -> tuple[Updates, OptimizerState]:
        if params is None:
            raise ValueError("This optimizer needs the parameters: update(grads, state, params).")
        weights, flat, groups = by_path(params), by_path(grads), groups_of(state)
        _check_paths(weights, flat, "the gradient")
        if per_device:
            flat, groups, weights = placement.varying_with((flat, groups, weights), (flat, weights))
        else:
            placement.refuse_pieces(weights, flat)
        stepped = functools.partial(_step, _Plan(build, plain, _stored_roles(state, weights)))
        typed = placement.with_types(stepped, (weights, groups), weights)
        updates, groups = typed(numbers, flat, groups, weights)
        return with_values(grads, updates), next_state(state, groups)

    return optax.GradientTransformationExtraArgs(init, update)


def _outline(placeholder: Params, last: list[OptimizerState]) -> OptimizerState:
    """Shows optax where the state is like the parameters. The rest is as at the last `init`."""
    known = last[0] if last else OptimizerState(0, 0, 0, None, 0, 0)  # type: ignore[arg-type]
    return known._replace(**{n: placeholder for n in MIRRORS if getattr(known, n) is not None})


def _stored_roles(state: OptimizerState, weights: Flat) -> tuple[tuple[str, Role], ...]:
    spelled = dict(key.rsplit("=", 1) for key in state.roles)
    _check_paths(weights, spelled, "the state")
    roles = {path: parse_role(spelled[path], weight.shape) for path, weight in weights.items()}
    for path, role in roles.items():
        if not fits(role):
            raise ValueError(
                f"{path[1:]} has the shape {role.shape}, and was a {role.spelled!r} at `init`. "
                "Call `init` on parameters of the shapes that `update` gets."
            )
    return tuple(sorted(roles.items()))


def _check_paths(weights: Flat, others: Mapping[str, object], name: str) -> None:
    if odd := weights.keys() ^ others.keys():
        raise ValueError(
            f"The parameters and {name} differ: only one of them has {min(odd)[1:]}. Pass the same "
            "parameters to `init` and `update`, and only those that have a gradient, as "
            "`nnx.state(model, nnx.Param)` or `eqx.partition` gives them."
        )
