"""Sends the leaves that are matrices to one transformation, and the rest to another."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .chains import with_named_extra_args
from .paths import named_leaves
from .role import IN, OUT, STACK, Role
from .trees import Params, PyTree, Updates

_LOSS_FUNCTIONS = ("value_fn", "obj_fn")  # Optax's names for the extra arguments that take weights.


class OnMatricesState(NamedTuple):
    """The states of the two transformations. One that gets no leaves has `None`."""

    matrices: optax.OptState
    rest: optax.OptState


class MatrixReshape(NamedTuple):
    """Makes matrices of a leaf: reshape to `view`, transpose by `order`, reshape to `shape`."""

    view: Sequence[int]
    order: Sequence[int]
    shape: Sequence[int]
    is_stack: bool = False

    def to_matrices(self, leaf: jax.Array) -> PyTree:
        """Returns the leaf as a matrix, or as a list of matrices if it is a stack."""
        matrices = jax.lax.transpose(jnp.reshape(leaf, self.view), self.order).reshape(self.shape)
        return list(jnp.unstack(matrices)) if self.is_stack else matrices

    def from_matrices(self, matrices: PyTree, shape: Sequence[int]) -> jax.Array:
        """Undoes `to_matrices`, given the leaf's shape."""
        ordered = [self.view[axis] for axis in self.order]
        joined = (jnp.stack(matrices) if self.is_stack else matrices).reshape(ordered)
        return jax.lax.transpose(joined, np.argsort(self.order).tolist()).reshape(shape)


def on_matrices(
    matrices: optax.GradientTransformation, rest: optax.GradientTransformation, folds: PyTree
) -> optax.GradientTransformationExtraArgs:
    """Applies `matrices` to leaves reshaped to (fan-in, fan-out), and `rest` to the others.

    Each sees the parameters' tree, with an `optax.MaskedNode` for each leaf that the other gets.
    Both get the extra arguments of `update`, with `grad` and the loss function restricted likewise.

    Args:
        matrices: Gets leaves of rank 2. A stack comes as a list of its matrices.
        rest: Gets its leaves in their own shapes.
        folds: A tree like the parameters. Each leaf is a `Role`, `None`, a (fan-in, fan-out) tuple,
            or a (count, fan-in, fan-out) tuple for a stack. Only a `Role` can reorder axes.
    """
    by_path = {leaf.names: leaf.value for leaf in named_leaves(folds, _is_fold)}
    optimizers = with_named_extra_args(matrices), with_named_extra_args(rest)

    def partition(tree: Updates) -> tuple[list[MatrixReshape | None], list[MatrixReshape | None]]:
        reshapes, others = [], []
        for leaf in named_leaves(tree):
            if leaf.names not in by_path:
                raise ValueError(f"`folds` has no entry for {leaf.path}. Give a tuple, or None.")
            shape = jnp.shape(leaf.value)
            reshapes.append(reshape_for(by_path[leaf.names], shape, leaf.path))
            unchanged = MatrixReshape(view=shape, order=range(len(shape)), shape=shape)
            others.append(None if reshapes[-1] else unchanged)
        return reshapes, others

    def init(params: Params) -> OnMatricesState:
        matrices_state, rest_state = (
            optimizer.init(_select(reshapes, params)) if any(reshapes) else None
            for reshapes, optimizer in zip(partition(params), optimizers, strict=True)
        )
        return OnMatricesState(matrices=matrices_state, rest=rest_state)

    def update(
        grads: Updates, state: OnMatricesState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, OnMatricesState]:
        updates, states = grads, []
        for reshapes, optimizer, own in zip(partition(grads), optimizers, state, strict=True):
            if any(reshapes):
                weights = None if params is None else _select(reshapes, params)
                narrowed = extra | _extra_args_for(reshapes, params, extra)
                part, own = optimizer.update(_select(reshapes, grads), own, weights, **narrowed)
                updates = _merge(reshapes, part, updates)
            states.append(own)
        return updates, OnMatricesState(*states)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_fold(node: object) -> bool:
    if isinstance(node, (tuple, list)) and node:
        return all(isinstance(size, numbers.Integral) for size in node)
    return node is None


def reshape_for(
    fold: Role | Sequence[int] | None, shape: Sequence[int], path: str
) -> MatrixReshape | None:
    """Returns the reshape that an entry of `folds` asks for, or `None` if it is no matrix."""
    if isinstance(fold, Role):
        own = fold.unfused
        if not own.fold:
            return None
        order = [i for side in (STACK, IN, OUT) for i, axis in enumerate(own.axes) if axis == side]
        is_stack = STACK in own.axes
        matrix_shape = (-1, *own.fold) if is_stack else own.fold
        return MatrixReshape(view=own.shape, order=order, shape=matrix_shape, is_stack=is_stack)
    if not fold:
        return None
    leading = {math.prod(shape[:count]) for count in range(len(shape))}
    if math.prod(fold) != math.prod(shape) or (fold[0] not in leading and fold[-1] in leading):
        raise ValueError(
            f"{path} has the shape {shape}, which can't be reshaped to {tuple(fold)} in that "
            "order. Give its `Role` in `folds`, which also says how to stack and transpose it."
        )
    return MatrixReshape(view=shape, order=range(len(shape)), shape=fold, is_stack=len(fold) > 2)


def _select(reshapes: Sequence[MatrixReshape | None], tree: Updates) -> Updates:
    def part(leaf: jax.Array, reshape: MatrixReshape | None) -> PyTree:
        return reshape.to_matrices(leaf) if reshape else optax.MaskedNode()

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(part, leaves, reshapes))


def _merge(reshapes: Sequence[MatrixReshape | None], part: Updates, tree: Updates) -> Updates:
    """Returns `tree` with the leaves of `part`, which is laid out as `_select` gives it."""

    def whole(leaf: jax.Array, own: PyTree, reshape: MatrixReshape | None) -> jax.Array:
        return reshape.from_matrices(own, jnp.shape(leaf)) if reshape else leaf

    leaves, structure = jax.tree.flatten(tree)
    parts = structure.flatten_up_to(part)  # type: ignore[attr-defined]  # JAX's stubs lack it.
    return jax.tree.unflatten(structure, map(whole, leaves, parts, reshapes))


def _extra_args_for(
    reshapes: Sequence[MatrixReshape | None], params: Params, extra: dict[str, Any]
) -> dict[str, Any]:
    def of_own_leaves(loss: Callable[[Params], jax.Array]) -> Callable[[Params], jax.Array]:
        return lambda part, obj_fn=None, **_: loss(_merge(reshapes, part, params))

    own = {name: of_own_leaves(extra[name]) for name in _LOSS_FUNCTIONS if name in extra}
    return own | ({"grad": _select(reshapes, extra["grad"])} if "grad" in extra else {})
