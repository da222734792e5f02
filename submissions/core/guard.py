"""Applies an update only if the step is good, in the way that suits the device."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from .harness import Tree


def _can_branch() -> bool:
    """On a CPU a branch is free and updates in place, where selecting copies the old state.

    An accelerator has to send a branch's condition to the host, which would stop the host from
    running ahead of it.
    """
    return jax.default_backend() == "cpu"


def apply_if(condition: jax.Array, update: Callable[..., Tree], *old: Tree) -> Tree:
    """`update(*old)` in the dtypes of `old`, or `old` itself, bit for bit."""

    def updated(*old: Tree) -> Tree:
        return jax.tree.map(lambda new, was: jnp.asarray(new, was.dtype), update(*old), old)

    if _can_branch():
        return jax.lax.cond(condition, updated, lambda *old: old, *old)
    return jax.tree.map(lambda new, was: jnp.where(condition, new, was), updated(*old), old)
