"""The state of a whole optimizer as its user sees it, and what can be read from it."""

import math
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from .matrices import cut_of
from .moments import nodes_of
from .padding import roomy
from .paths import by_path, classes_from, is_weight, named_leaves, with_values
from .role import Role
from .trees import Flat, Params, PyTree, widened

T = TypeVar("T")
Groups = dict[str, Flat]  # A dict of arrays for each of the state's fields but `roles`.
MIRRORS = ("mu", "nu", "average", "remainders")


class OptimizerState(NamedTuple):
    """The first four are trees like the parameters, or `None` if no parameter has that part.

    As under `optax.masked`, a parameter that lacks a part has an `optax.MaskedNode` in its place.

    Attributes:
        mu: The momentum, unless it is kept in a basis.
        nu: The second moment, likewise.
        average: Of the weights before the last update. `averaged_params` brings it up to date.
        remainders: What rounding has taken off half-precision weights.
        shared: The scalars, and the stacks of tiles or blocks, in the order of the sorted paths.
        roles: Its keys say which path has which role. They hold when a loop drops flax's boxes.
    """

    mu: Params | None
    nu: Params | None
    average: Params | None
    remainders: Params | None
    shared: dict[str, Any]
    roles: dict[str, None]


class Packing:
    """Sorts the leaves of a chain's own state into `Groups`, and back."""

    def __init__(self, shapes: optax.OptState, roles: dict[str, Role]) -> None:
        self._roles = roles
        leaves, self._structure = jax.tree.flatten_with_path(shapes, is_leaf=_is_list)
        self._slots = [self._slot(path, leaf) for path, leaf in leaves]

    def _slot(self, path: jax.tree_util.KeyPath, leaf: Any) -> tuple[str, str, Any]:
        """Returns the group, the key, and the cut of a folded matrix or the shape of a stack."""
        names = [jax.tree_util.keystr((key,), simple=True) for key in path]
        if not (role := self._roles.get(names[-1])):
            return "shared", ".".join(name for name in names if name != "inner"), leaf.shape
        return names[-2], names[-1], "matrices" in names and cut_of(role, role.shape, names[-1])

    def packed(self, state: optax.OptState) -> Groups:
        groups: Groups = {name: {} for name in (*MIRRORS, "shared")}
        for (group, key, form), leaf in zip(
            self._slots, jax.tree.leaves(state, _is_list), strict=True
        ):
            if group == "shared" and len(form) == 3:
                leaf = jnp.pad(leaf, [(0, b - a) for a, b in zip(form, roomy(form), strict=True)])
            elif group != "shared" and form:
                leaf = form.unfold(leaf, self._roles[key].shape)
            groups[group][key] = leaf
        return groups

    def unpacked(self, groups: Groups) -> optax.OptState:
        leaves = []
        for group, key, form in self._slots:
            leaf, is_shared = groups[group].get(key), group == "shared"
            shape = (form and roomy(form)) if is_shared else self._roles[key].shape
            if leaf is None or leaf.shape != shape:
                raise ValueError(
                    f"The state does not fit: {group}/{key.lstrip('/')} should have the shape "
                    f"{shape}. Pass the state that this optimizer made for these parameters. If an "
                    "earlier release saved it, finish the run on that release."
                )
            leaves.append(
                leaf[*map(slice, form)] if is_shared else form.fold(leaf) if form else leaf
            )
        return jax.tree.unflatten(self._structure, leaves)


def _is_list(node: object) -> bool:
    return isinstance(node, list)  # The matrices of one stacked parameter.


def first_state(groups: Groups, params: Params, roles: dict[str, Role]) -> OptimizerState:
    def mirror(values: Flat) -> Params | None:
        return with_values(params, values, lambda x: optax.MaskedNode() if is_weight(x) else None)

    mu, nu, average, remainders = (mirror(groups[n]) if groups[n] else None for n in MIRRORS)
    spelled = dict.fromkeys(f"{path}={role.spelled}" for path, role in roles.items())
    shared = _with_partition_names(groups["shared"], params)
    return OptimizerState(mu, nu, average, remainders, shared, spelled)


def _with_partition_names(shared: Flat, params: Params) -> dict[str, Any]:
    """Boxes the stacks if linen's `Partitioned` boxes the weights, so that its rules split them."""
    boxed = [x for x in named_leaves(params) if "Partitioned" in classes_from("flax", x.box)]
    covered: dict[object, int] = {}
    for leaf in boxed:
        for name in set(jax.tree.leaves(leaf.axis_names)):
            covered[name] = covered.get(name, 0) + math.prod(leaf.value.shape)
    names = tuple(sorted(covered, key=lambda name: (-covered[name], name)))

    def box(stack: jax.Array) -> Any:
        sides = [n for n, size in enumerate(stack.shape) if size % jax.device_count() == 0]
        if not (names and sides):
            return stack
        # A logical name may stand for no axis, and the rules take one name for each side.
        is_logical = "LogicallyPartitioned" in classes_from("flax", boxed[0].box)
        entry = names[0] if is_logical or len(names) == 1 else names
        spec = tuple(entry if side == sides[0] else None for side in range(stack.ndim))
        return boxed[0].box.replace(value=stack, names=spec)

    return {key: box(stack) for key, stack in shared.items()}


def groups_of(state: OptimizerState) -> Groups:
    shared = {key: jax.tree.leaves(box)[0] for key, box in state.shared.items()}
    return {name: by_path(getattr(state, name)) for name in MIRRORS} | {"shared": shared}


def shared_leaves(state: OptimizerState, key: str) -> list[jax.Array]:
    """Returns the array of this name, or nothing if the state has none."""
    leaves = jax.tree.leaves(state.shared.get(key)) if isinstance(state.shared, dict) else []
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]


def next_state(state: OptimizerState, groups: Groups) -> OptimizerState:
    """It has the containers and the boxes that `state` came in."""
    shared = {f"/{key}": leaf for key, leaf in groups["shared"].items()}
    mirrors = {name: with_values(getattr(state, name), groups[name]) for name in MIRRORS}
    return state._replace(**mirrors, shared=with_values(state.shared, shared))


def averaged_params(state: optax.OptState, params: T) -> T:
    """Returns the weights to evaluate: `sprint`'s average of those that it trains, and the rest.

    Args:
        state: Any tree that holds sprint's state, such as that of a wrapper around it.
        params: The weights after the last update, which are part of the average.
    """
    found = [own for own in nodes_of(OptimizerState, state) if own.average is not None]
    if not found:
        raise ValueError(
            "The state holds 0 averages. Only `optim.sprint` keeps one. Of an `nnx.Optimizer` or "
            "a `TrainState`, pass `opt_state`."
        )
    weights, averages = by_path(params), dict[str, jax.Array]()
    for groups in map(groups_of, found):
        share = groups["shared"]["share"]
        for path, old in groups["average"].items():
            if path in averages or path not in weights or weights[path].shape != old.shape:
                fault = "has two averages" if path in averages else "is not among the parameters"
                raise ValueError(
                    f"{path[1:]} of shape {old.shape} {fault}. Pass the state of one model, and "
                    "its parameters in the tree that the optimizer gets."
                )
            lead = share.reshape(share.shape + (1,) * (old.ndim - share.ndim))  # As after `pmap`.
            new = old + lead.astype(old.dtype) * (widened(weights[path]) - old)
            averages[path] = new.astype(weights[path].dtype)
    return with_values(params, averages)


def applied_rate(state: PyTree) -> jax.Array:
    """Returns the rate of the last update, from any tree that holds one optimizer's state."""
    found = nodes_of(OptimizerState, state)
    if len(found) != 1:
        raise ValueError(
            f"The state holds {len(found)} optimizers of this package, not one. Pass the part that "
            'holds one, such as `opt_state`, or `state.inner_states["label"]` of a partition.'
        )
    return jax.tree.leaves(found[0].shared["rate"])[0]
