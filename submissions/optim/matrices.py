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
    """A side that has no leaves has no state."""

    matrices: optax.OptState
    rest: optax.OptState


class Cut(NamedTuple):
    """How a leaf becomes what its side sees: it is viewed so, put in order, and takes the shape."""

    view: Sequence[int]
    order: Sequence[int]
    shape: Sequence[int]
    is_stack: bool = False

    def fold(self, leaf: jax.Array) -> PyTree:
        folded = jax.lax.transpose(jnp.reshape(leaf, self.view), self.order).reshape(self.shape)
        return list(jnp.unstack(folded)) if self.is_stack else folded

    def unfold(self, folded: PyTree, shape: Sequence[int]) -> jax.Array:
        ordered = [self.view[axis] for axis in self.order]
        joined = (jnp.stack(folded) if self.is_stack else folded).reshape(ordered)
        return jax.lax.transpose(joined, np.argsort(self.order).tolist()).reshape(shape)


def on_matrices(
    matrices: optax.GradientTransformation, rest: optax.GradientTransformation, folds: PyTree
) -> optax.GradientTransformationExtraArgs:
    """Applies `matrices` to leaves reshaped to (fan-in, fan-out), and `rest` to the others.

    Each sees the parameters' tree, with an `optax.MaskedNode` for each leaf of the other side.
    Both get the extra arguments of `update`, with `grad` and the loss function cut down likewise.

    Args:
        matrices: Its leaves have rank 2. A stack comes as a list of its matrices.
        rest: Its leaves are as they were.
        folds: A tree like the parameters. Each leaf is a `Role`, `None`, a (fan-in, fan-out) tuple,
            or a (count, fan-in, fan-out) tuple for a stack. Only a `Role` can reorder axes.
    """
    by_path = {leaf.names: leaf.value for leaf in named_leaves(folds, _is_fold)}
    optimizers = with_named_extra_args(matrices), with_named_extra_args(rest)

    def sides_of(tree: Updates) -> tuple[list[Cut | None], list[Cut | None]]:
        cuts, others = [], []
        for leaf in named_leaves(tree):
            if leaf.names not in by_path:
                raise ValueError(f"`folds` has no entry for {leaf.path}. Give a tuple, or None.")
            shape = jnp.shape(leaf.value)
            cuts.append(cut_of(by_path[leaf.names], shape, leaf.path))
            others.append(None if cuts[-1] else Cut(shape, range(len(shape)), shape))
        return cuts, others

    def init(params: Params) -> OnMatricesState:
        pairs = zip(sides_of(params), optimizers, strict=True)
        return OnMatricesState(*(o.init(_take(c, params)) if any(c) else None for c, o in pairs))

    def update(
        grads: Updates, state: OnMatricesState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, OnMatricesState]:
        updates, states = grads, []
        for cuts, optimizer, own in zip(sides_of(grads), optimizers, state, strict=True):
            if any(cuts):
                weights = None if params is None else _take(cuts, params)
                narrowed = extra | _narrowed(cuts, params, extra)
                part, own = optimizer.update(_take(cuts, grads), own, weights, **narrowed)
                updates = _put(cuts, part, updates)
            states.append(own)
        return updates, OnMatricesState(*states)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_fold(node: object) -> bool:
    if isinstance(node, (tuple, list)) and node:
        return all(isinstance(size, numbers.Integral) for size in node)
    return node is None


def cut_of(fold: Role | Sequence[int] | None, shape: Sequence[int], path: str) -> Cut | None:
    if isinstance(fold, Role):
        own = fold.unfused
        order = [i for side in (STACK, IN, OUT) for i, axis in enumerate(own.axes) if axis == side]
        is_stack = STACK in own.axes
        return Cut(own.shape, order, (-1,) * is_stack + own.fold, is_stack) if own.fold else None
    if not fold:
        return None
    leading = {math.prod(shape[:count]) for count in range(len(shape))}
    if math.prod(fold) != math.prod(shape) or (fold[0] not in leading and fold[-1] in leading):
        raise ValueError(
            f"{path} has the shape {shape}, which does not fold to {tuple(fold)} in that order. "
            "Give its `Role` in `folds`, which also says how to stack and turn it."
        )
    return Cut(shape, range(len(shape)), fold, len(fold) > 2)


def _take(cuts: Sequence[Cut | None], tree: Updates) -> Updates:
    def part(leaf: jax.Array, cut: Cut | None) -> PyTree:
        return cut.fold(leaf) if cut else optax.MaskedNode()

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(part, leaves, cuts))


def _put(cuts: Sequence[Cut | None], part: Updates, tree: Updates) -> Updates:
    """Returns `tree` with one side's leaves from `part`, which is as `_take` gives it."""

    def whole(leaf: jax.Array, own: PyTree, cut: Cut | None) -> jax.Array:
        return cut.unfold(own, jnp.shape(leaf)) if cut else leaf

    leaves, structure = jax.tree.flatten(tree)
    parts = structure.flatten_up_to(part)  # type: ignore[attr-defined]  # JAX's stubs lack it.
    return jax.tree.unflatten(structure, map(whole, leaves, parts, cuts))


def _narrowed(cuts: Sequence[Cut | None], params: Params, extra: dict[str, Any]) -> dict[str, Any]:
    def of_own_leaves(loss: Callable[[Params], jax.Array]) -> Callable[[Params], jax.Array]:
        return lambda part, obj_fn=None, **_: loss(_put(cuts, part, params))

    own = {name: of_own_leaves(extra[name]) for name in _LOSS_FUNCTIONS if name in extra}
    return own | ({"grad": _take(cuts, extra["grad"])} if "grad" in extra else {})
