"""Handles the workload's own state, whose containers may change from one call to the next."""

import jax
import jax.numpy as jnp

from .harness import Tree


def _by_path(tree: Tree) -> dict[str, jax.Array]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def align(old: Tree, new: Tree) -> tuple[Tree, Tree]:
    """Gives both states one structure, so that a step can choose between them.

    Some models turn `{}` into `None`, or a FrozenDict into a dict, on their first call. Keeping
    the old containers spares a second compile. If the leaves themselves changed, the new
    structure wins, and a leaf without an old value counts as zero.
    """
    before, after = _by_path(old), _by_path(new)
    if before.keys() == after.keys():
        structure, paths = jax.tree.structure(old), before
    else:
        structure, paths = jax.tree.structure(new), after

    def old_value(path: str) -> jax.Array:
        fits = path in before and jnp.shape(before[path]) == jnp.shape(after[path])
        return before[path] if fits else jnp.zeros_like(after[path])

    return (
        jax.tree.unflatten(structure, [old_value(path) for path in paths]),
        jax.tree.unflatten(structure, [after[path] for path in paths]),
    )


def stays_finite(old: Tree, new: Tree) -> jax.Array:
    """False if any value of the aligned states was finite and no longer is."""
    verdicts = [
        jnp.all(jnp.isfinite(after) | ~jnp.isfinite(before))
        for before, after in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
        if jnp.issubdtype(jnp.result_type(after), jnp.inexact)
    ]
    return jnp.all(jnp.array(verdicts, bool))
