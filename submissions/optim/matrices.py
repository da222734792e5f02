"""Sends the leaves that are matrices to one transformation, and the rest to another."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .paths import named_leaves
from .role import IN, OUT, STACK
from .trees import Params, PyTree, Updates

_LOSS_FUNCTIONS = ("value_fn", "obj_fn")  # Optax's names for the extra arguments that take weights.


class OnMatricesState(NamedTuple):
    """A side that has no leaves has no state."""

    matrices: optax.OptState
    rest: optax.OptState


class OnTreeState(NamedTuple):
    """The state of a side that sees the parameters' own tree, and not a list."""

    inner: optax.OptState


def on_matrices(
    matrices: optax.GradientTransformation, rest: optax.GradientTransformation, folds: PyTree
) -> optax.GradientTransformationExtraArgs:
    """Applies `matrices` to leaves reshaped to (fan-in, fan-out), and `rest` to the others.

    Both get the extra arguments of `update`, with `grad` and the loss function cut down to their
    own leaves. A side that can't start on a list, because it holds a mask made for the whole tree,
    sees that tree instead, with an `optax.MaskedNode` for each leaf of the other side.

    Args:
        matrices: Sees a list of rank-2 arrays.
        rest: Sees a list of the other leaves, as they are.
        folds: A tree like the parameters. Each leaf is `None`, a (fan-in, fan-out) tuple, a
            (count, fan-in, fan-out) tuple for a stack, or the `fold` of a `Role`.
    """
    by_path = {leaf.names: leaf.value for leaf in named_leaves(folds, _is_fold)}
    optimizers = [optax.with_extra_args_support(side) for side in (matrices, rest)]

    def sides_of(tree: Updates) -> list[_Side]:
        own = []
        for leaf in named_leaves(tree):
            if leaf.names not in by_path:
                raise ValueError(f"`folds` has no entry for {leaf.path}. Give a tuple, or None.")
            own.append(by_path[leaf.names])
        return [_Side(own, takes_matrices) for takes_matrices in (True, False)]

    def init(params: Params) -> OnMatricesState:
        pairs = zip(sides_of(params), optimizers, strict=True)
        return OnMatricesState(*(side.init(optimizer, params) for side, optimizer in pairs))

    def update(
        grads: Updates, state: OnMatricesState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, OnMatricesState]:
        updates, states = grads, []
        for side, optimizer, own in zip(sides_of(grads), optimizers, state, strict=True):
            if side.members:
                part, own = side.update(optimizer, grads, own, params, extra)
                updates = side.put(part, updates)
            states.append(own)
        return updates, OnMatricesState(*states)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_fold(node: object) -> bool:
    if isinstance(node, (tuple, list)) and node:
        return all(isinstance(size, numbers.Integral) for size in node)
    return node is None


@dataclasses.dataclass(frozen=True)
class _Side:
    folds: Sequence[Sequence[int] | None]  # One for each leaf.
    takes_matrices: bool
    as_tree: bool = False

    @property
    def members(self) -> list[int]:
        return [i for i, fold in enumerate(self.folds) if bool(fold) == self.takes_matrices]

    def init(self, optimizer: optax.GradientTransformation, params: Params) -> optax.OptState:
        if not self.members:
            return None
        listed = self.take(params)
        try:
            return optimizer.init(listed)
        except ValueError:  # JAX's error for trees that differ.
            return OnTreeState(optimizer.init(dataclasses.replace(self, as_tree=True).take(params)))

    def update(
        self,
        optimizer: optax.GradientTransformationExtraArgs,
        grads: Updates,
        state: optax.OptState,
        params: Params | None,
        extra: dict[str, Any],
    ) -> tuple[Updates, optax.OptState]:
        side = dataclasses.replace(self, as_tree=isinstance(state, OnTreeState))

        def of_own_leaves(loss: Callable[[Params], jax.Array]) -> Callable[[Params], jax.Array]:
            return lambda part: loss(side.put(part, params))

        own = {name: of_own_leaves(extra[name]) for name in _LOSS_FUNCTIONS if name in extra}
        if "grad" in extra:
            own["grad"] = side.take(extra["grad"])
        inner = state.inner if isinstance(state, OnTreeState) else state
        weights = None if params is None else side.take(params)
        updates, inner = optimizer.update(side.take(grads), inner, weights, **extra | own)
        return updates, OnTreeState(inner) if side.as_tree else inner

    def take(self, tree: Updates) -> Updates:
        leaves, structure = jax.tree.flatten(tree)
        parts = {i: _cut(leaves[i], self.folds[i]) for i in self.members}
        if not self.as_tree:
            return jax.tree.leaves(list(parts.values()))
        return jax.tree.unflatten(
            structure, [parts.get(i, optax.MaskedNode()) for i in range(len(leaves))]
        )

    def put(self, part: Updates, tree: Updates) -> Updates:
        """Returns `tree` with this side's leaves from `part`, which is as `take` gives it."""
        (leaves, structure), pieces = jax.tree.flatten(tree), iter(jax.tree.leaves(part))
        for i in self.members:
            fold, shape = self.folds[i], jnp.shape(leaves[i])
            count = math.prod(shape) // math.prod(fold[-2:]) if fold else 1
            own = [next(pieces) for _ in range(count)]
            order = _order(fold, len(shape))
            joined = (jnp.stack(own) if count > 1 else own[0]).reshape([shape[a] for a in order])
            leaves[i] = joined.transpose(np.argsort(order).tolist())
        return jax.tree.unflatten(structure, leaves)


def _order(fold: Sequence[int] | None, rank: int) -> list[int]:
    """The axes that stack, then those of the fan-in, then those of the fan-out."""
    axes = getattr(fold, "axes", IN * rank)
    return sorted(range(rank), key=lambda axis: (STACK, IN, OUT).index(axes[axis]))


def _cut(leaf: jax.Array, fold: Sequence[int] | None) -> jax.Array | list[jax.Array]:
    """Returns a stack's matrices in a list."""
    if not fold:
        return leaf
    shape = (-1, *fold) if STACK in getattr(fold, "axes", "") else fold
    folded = leaf.transpose(_order(fold, leaf.ndim)).reshape(shape)
    return list(jnp.unstack(folded)) if folded.ndim > 2 else folded
