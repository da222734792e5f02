"""Sends the leaves that are matrices to one transformation, and the rest to another."""

from typing import NamedTuple

import jax
import optax

from .trees import Params, PyTree, Updates


class OnMatricesState(NamedTuple):
    """A side that has no leaves has no state."""

    matrices: optax.OptState
    rest: optax.OptState


def on_matrices(
    matrices: optax.GradientTransformation, rest: optax.GradientTransformation, folds: PyTree
) -> optax.GradientTransformation:
    """Applies `matrices` to leaves reshaped to (fan-in, fan-out), and `rest` to the others.

    Args:
        matrices: Sees a list of rank-2 arrays.
        rest: Sees a list of the other leaves, as they are.
        folds: A tree like the parameters, with a (fan-in, fan-out) tuple or `None` for each leaf.
    """

    def folds_of(tree: Updates) -> list[tuple[int, int] | None]:
        return jax.tree.structure(tree).flatten_up_to(folds)  # type: ignore[attr-defined]

    def split(tree: Updates | None) -> tuple[Updates, Updates]:
        if tree is None:
            return None, None
        pairs = list(zip(jax.tree.leaves(tree), folds_of(tree), strict=True))
        return [x.reshape(fold) for x, fold in pairs if fold], [x for x, fold in pairs if not fold]

    def init(params: Params) -> OnMatricesState:
        sides = zip((matrices, rest), split(params), strict=True)
        return OnMatricesState(*(side.init(leaves) if leaves else None for side, leaves in sides))

    def update(
        grads: Updates, state: OnMatricesState, params: Params | None = None
    ) -> tuple[Updates, OnMatricesState]:
        sides = zip((matrices, rest), split(grads), state, split(params), strict=True)
        results: list[tuple[Updates, optax.OptState]] = [
            side.update(g, s, p) if g else ([], None) for side, g, s, p in sides
        ]
        folded, others = (iter(updates) for updates, _ in results)
        leaves, structure = jax.tree.flatten(grads)
        pairs = zip(leaves, folds_of(grads), strict=True)
        updates = [next(folded if fold else others).reshape(g.shape) for g, fold in pairs]
        return jax.tree.unflatten(structure, updates), OnMatricesState(*(s for _, s in results))

    return optax.GradientTransformation(init, update)
