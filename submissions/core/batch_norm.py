"""The step: finds batch norm's statistics, and lets it see a batch in parts."""

import re
from collections.abc import Callable

import jax
import jax.numpy as jnp

from .workload import Batch, Logits, ModelState, example_count

_STATISTICS = {"mean", "var", "variance", "cov", "covariance"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")


def has_statistics(model_state: ModelState) -> bool:
    return bool(statistics_of(model_state))


def statistics_of(model_state: ModelState) -> dict[str, jax.Array]:
    """Returns the leaves that may be running averages, by their paths."""
    return {
        jax.tree_util.keystr(path): leaf
        for path, leaf in jax.tree.leaves_with_path(model_state)
        if _names_a_statistic(jax.tree_util.keystr(path[-1:]))
        if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
    }


def _names_a_statistic(name: str) -> bool:
    return any(word.lower().removesuffix("s") in _STATISTICS for word in _WORD.findall(name))


def with_statistics(model_state: ModelState, statistics: dict[str, jax.Array]) -> ModelState:
    return jax.tree.map_with_path(
        lambda path, leaf: statistics.get(jax.tree_util.keystr(path), leaf), model_state
    )


def in_parts(
    forward: Callable[[Batch, jax.Array], tuple[Logits, ModelState]],
    batch: Batch,
    rng: jax.Array,
    most: int,
) -> tuple[Logits, ModelState]:
    """Runs the model on equal parts of at most `most` examples, side by side.

    This is ghost batch norm (Hoffer et al. 2017, arXiv 1705.08741). Each part is a run of
    neighbours, so it lies on one device, and no statistics cross between devices. The batch stays
    whole if it has no common example axis, or if equal parts would be under half that size.
    """
    size = example_count(batch) or 0
    part = max((n for n in range(most // 2 + 1, most + 1) if size % n == 0), default=size)
    if size <= most or part == size:
        return forward(batch, rng)
    parts = jax.tree.map(lambda x: x.reshape(-1, part, *x.shape[1:]), batch)
    logits, states = jax.vmap(forward)(parts, jax.random.split(rng, size // part))
    if any(x.shape[1:2] != (part,) for x in jax.tree.leaves(logits)):  # They can't be joined.
        return forward(batch, rng)

    def merged(x: jax.Array) -> jax.Array:
        return jnp.mean(x, 0) if jnp.issubdtype(x.dtype, jnp.inexact) else x[0]

    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), logits), jax.tree.map(merged, states)
