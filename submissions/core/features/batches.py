"""Finds a batch's example axis, and batch norm's statistics in a model's state."""

import re

import jax
import jax.numpy as jnp
import numpy as np

from ..workload import Batch, ModelState

_STATISTICS = {"mean", "var", "variance", "cov", "covariance"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")


def example_count(batch: Batch) -> int | None:
    """Returns the length of the first axis that all leaves share. Packed graphs have none."""
    sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
    return sizes.pop()[0] if len(sizes) == 1 and () not in sizes else None


def statistics_of(model_state: ModelState) -> dict[str, jax.Array]:
    """Returns the leaves that may be running averages, by their paths."""
    return {
        jax.tree_util.keystr(path): leaf
        for path, leaf in jax.tree.leaves_with_path(model_state)
        if _names_a_statistic(jax.tree_util.keystr(path[-1:]))
        if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    }


def has_statistics(model_state: ModelState) -> bool:
    """Returns whether the model keeps running averages, as batch norm does."""
    return bool(statistics_of(model_state))


def with_statistics(model_state: ModelState, statistics: dict[str, jax.Array]) -> ModelState:
    """Returns the state with these values in place of those from `statistics_of`."""
    return jax.tree.map_with_path(
        lambda path, leaf: statistics.get(jax.tree_util.keystr(path), leaf), model_state
    )


def _names_a_statistic(name: str) -> bool:
    return any(word.lower().removesuffix("s") in _STATISTICS for word in _WORD.findall(name))
