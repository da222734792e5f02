"""The state of a whole optimizer as its user sees it, and what can be read from it."""

import math
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from .matrices import MatrixReshape, reshape_for
from .matrix_sharding import padded_shape
from .moments import nodes_of
from .paths import Flat, by_path, classes_from, is_weight, named_leaves, with_values
from .role import Role, Shape
from .trees import Params, PyTree, widened

T = TypeVar("T")
Groups = dict[str, Flat]  # A dict of arrays for each of the state's fields but `roles`.
PER_PARAMETER_FIELDS = ("mu", "nu", "average", "remainders")


class OptimizerState(NamedTuple):
    """The state of `sprint`, `muon`, `soap` and `shampoo`.

    The first four fields are trees like the parameters, or `None` if no parameter has that part.
    As under `optax.masked`, a parameter that lacks a part has an `optax.MaskedNode` in its place.

    Attributes:
        mu: The momentum, unless it is kept in an eigenbasis.
        nu: The second moment, likewise.
        average: Of the weights before the last update. `averaged_params` brings it up to date.
        remainders: The Kahan compensation of half-precision weights.
        shared: The scalars, and the stacks of blocks, in the order of the sorted paths.
        roles: Its keys say which path has which role. They hold when a loop drops flax's boxes.
    """

    mu: Params | None
    nu: Params | None
    average: Params | None
    remainders: Params | None
    shared: dict[str, Any]
    roles: dict[str, None]


class _Slot(NamedTuple):
    """Where one leaf of a chain's state is kept in `OptimizerState`."""

    group: str
    key: str
    shape: Shape  # A shared array's shape before padding, or else the parameter's shape.
    reshape: MatrixReshape | None = None  # Set if the chain holds the parameter as matrices.


class StatePacker:
    """Sorts the leaves of a chain's own state into `Groups`, and back."""

    def __init__(self, shapes: optax.OptState, roles: dict[str, Role]) -> None:
        leaves, self._structure = jax.tree.flatten_with_path(shapes, is_leaf=_is_list)
        self._slots = [_slot_of(path, leaf, roles) for path, leaf in leaves]

    def pack(self, state: optax.OptState) -> Groups:
        """Pads the stacks of blocks, and gives every other leaf its parameter's shape."""
        groups: Groups = {name: {} for name in (*PER_PARAMETER_FIELDS, "shared")}
        for slot, leaf in zip(self._slots, jax.tree.leaves(state, _is_list), strict=True):
            if slot.group == "shared" and len(slot.shape) == 3:
                sizes = zip(slot.shape, padded_shape(slot.shape), strict=True)
                leaf = jnp.pad(leaf, [(0, padded - size) for size, padded in sizes])
            elif slot.reshape:
                leaf = slot.reshape.from_matrices(leaf, slot.shape)
            groups[slot.group][slot.key] = leaf
        return groups

    def unpack(self, groups: Groups) -> optax.OptState:
        """Undoes `pack`. Raises `ValueError` if an array is missing or has another shape."""
        leaves = []
        for slot in self._slots:
            leaf = groups[slot.group].get(slot.key)
            is_shared = slot.group == "shared"
            shape = padded_shape(slot.shape) if is_shared and slot.shape else slot.shape
            if leaf is None or leaf.shape != shape:
                raise ValueError(
                    f"The state does not fit: {slot.group}/{slot.key.lstrip('/')} should have the "
                    f"shape {shape}. Pass the state that this optimizer made for these parameters. "
                    "If an earlier release saved it, finish the run on that release."
                )
            if is_shared:
                leaf = leaf[tuple(slice(size) for size in slot.shape)]
            elif slot.reshape:
                leaf = slot.reshape.to_matrices(leaf)
            leaves.append(leaf)
        return jax.tree.unflatten(self._structure, leaves)


def _slot_of(path: jax.tree_util.KeyPath, leaf: Any, roles: dict[str, Role]) -> _Slot:
    names = [jax.tree_util.keystr((key,), simple=True) for key in path]
    role = roles.get(names[-1])
    if role is None:
        key = ".".join(name for name in names if name != "inner")
        return _Slot(group="shared", key=key, shape=leaf.shape)
    reshape = reshape_for(role, role.shape, names[-1]) if "matrices" in names else None
    return _Slot(group=names[-2], key=names[-1], shape=role.shape, reshape=reshape)


def _is_list(node: object) -> bool:
    return isinstance(node, list)  # The matrices of one stacked parameter.


def initial_state(groups: Groups, params: Params, roles: dict[str, Role]) -> OptimizerState:
    """Returns the state, with its per-parameter fields in the containers of `params`."""

    def like_params(values: Flat) -> Params | None:
        return with_values(params, values, lambda x: optax.MaskedNode() if is_weight(x) else None)

    fields = {
        name: like_params(groups[name]) if groups[name] else None for name in PER_PARAMETER_FIELDS
    }
    spelled = dict.fromkeys(f"{path}={role.spelled}" for path, role in roles.items())
    shared = _with_partition_names(groups["shared"], params)
    return OptimizerState(**fields, shared=shared, roles=spelled)


def _with_partition_names(shared: Flat, params: Params) -> dict[str, Any]:
    """Boxes the stacks if linen's `Partitioned` boxes the weights, so that its rules shard them."""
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
    """Returns the state's arrays, without their containers and flax boxes."""
    shared = {key: jax.tree.leaves(box)[0] for key, box in state.shared.items()}
    return {name: by_path(getattr(state, name)) for name in PER_PARAMETER_FIELDS} | {
        "shared": shared
    }


def next_state(state: OptimizerState, groups: Groups) -> OptimizerState:
    """Returns the arrays of `groups` in the containers and flax boxes of `state`."""
    shared = {f"/{key}": leaf for key, leaf in groups["shared"].items()}
    fields = {
        name: with_values(getattr(state, name), groups[name]) for name in PER_PARAMETER_FIELDS
    }
    return state._replace(**fields, shared=with_values(state.shared, shared))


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
        step_size = groups["shared"]["share"]
        for path, old in groups["average"].items():
            if path in averages or path not in weights or weights[path].shape != old.shape:
                fault = "has two averages" if path in averages else "is not among the parameters"
                raise ValueError(
                    f"{path[1:]} of shape {old.shape} {fault}. Pass the state of one model, and "
                    "its parameters in the tree that the optimizer gets."
                )
            # After `pmap`, even the step size has a leading axis for the devices.
            aligned = step_size.reshape(step_size.shape + (1,) * (old.ndim - step_size.ndim))
            new = old + aligned.astype(old.dtype) * (widened(weights[path]) - old)
            averages[path] = new.astype(weights[path].dtype)
    return with_values(params, averages)


def applied_rate(state: PyTree) -> jax.Array:
    """Returns the last update's learning rate, from any tree with one optimizer's state."""
    found = nodes_of(OptimizerState, state)
    if len(found) != 1:
        raise ValueError(
            f"The state holds {len(found)} optimizers of this package, not one. Pass the part that "
            'holds one, such as `opt_state`, or `state.inner_states["label"]` of a partition.'
        )
    return jax.tree.leaves(found[0].shared["rate"])[0]
