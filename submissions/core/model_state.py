"""Handles the workload's own state, whose containers may change from one call to the next."""

import jax
import jax.numpy as jnp

from .harness import Tree


def _by_path(tree: Tree) -> dict[str, jax.Array]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def align(old: Tree, new: Tree) -> tuple[Tree, Tree]:
    """Gives both states one structure, so that a step can choose between them.

    On their first call some models turn `{}` into `None`, a FrozenDict into a dict, or statistics
    of shape (n,) into (1, 1, n). Keeping the old form spares a second compile. If the leaves
    themselves changed, the new structure wins, and a leaf without an old value counts as zero.
    """
    before, after = _by_path(old), _by_path(new)
    form, paths = (old, before) if before.keys() == after.keys() else (new, after)
    kept, updated = [], []
    for path in paths:
        fits = path in before and jnp.size(before[path]) == jnp.size(after[path])
        kept.append(before[path] if fits else jnp.zeros_like(after[path]))
        updated.append(jnp.reshape(after[path], jnp.shape(kept[-1])))
    structure = jax.tree.structure(form)
    return jax.tree.unflatten(structure, kept), jax.tree.unflatten(structure, updated)


def stays_finite(old: Tree, new: Tree) -> jax.Array:
    """False if any value of the aligned states was finite and no longer is."""
    verdicts = [
        jnp.all(jnp.isfinite(after) | ~jnp.isfinite(before))
        for before, after in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
        if jnp.issubdtype(jnp.result_type(after), jnp.inexact)
    ]
    return jnp.all(jnp.array(verdicts, bool))
