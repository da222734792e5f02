"""Batch-norm statistics for weights that training never ran with."""

import collections
import re
from typing import Any

import jax
import jax.numpy as jnp

from .gradients import Objective
from .harness import Tree
from .model_state import align

_STATISTIC = re.compile(r"mean|var", re.IGNORECASE)
# Keeping one batch in four holds the cost of the extra forward passes to about a twelfth of
# training, however often the runner evaluates.
_STRIDE, _MOST_BATCHES, _MOST_BYTES = 4, 8, 2**30


def _statistics(model_state: Tree) -> dict[str, jax.Array]:
    return {
        jax.tree_util.keystr(path): leaf
        for path, leaf in jax.tree.leaves_with_path(model_state)
        if _STATISTIC.search(jax.tree_util.keystr(path[-1:]))
    }


def _replaced(model_state: Tree, statistics: dict[str, jax.Array]) -> Tree:
    return jax.tree.map_with_path(
        lambda path, leaf: statistics.get(jax.tree_util.keystr(path), leaf), model_state
    )


def has_statistics(model_state: Tree) -> bool:
    return bool(_statistics(model_state))


def blend_in(
    objective: Objective, params: Tree, model_state: Tree, batch: Tree, rng: Any, count: jax.Array
) -> tuple[Tree, jax.Array]:
    """Given the mean statistics of `count` batches, returns those with one batch more.

    A model offers only `new = m * old + (1 - m) * batch's`, with a momentum `m` that it keeps to
    itself and that may be 0.999. But `m` is the derivative of `new` by `old`, so one forward pass
    yields the batch's own statistics.
    """

    def run(statistics: dict[str, jax.Array]) -> tuple[dict[str, jax.Array], jax.Array]:
        logits, new_state = objective.forward(
            params, batch, _replaced(model_state, statistics), rng
        )
        return _statistics(align(model_state, new_state)[1]), objective.loss(logits, batch)[1]

    old = _statistics(model_state)
    new, momenta, n_valid = jax.jvp(run, (old,), (jax.tree.map(jnp.ones_like, old),), has_aux=True)
    good = (n_valid > 0) & jnp.array([jnp.isfinite(x).all() for x in new.values()]).all()
    blended = {}
    for name, momentum in momenta.items():
        value = old[name] + (new[name] - old[name]) / ((1 - momentum) * (count + 1))
        value = jnp.maximum(value, 0) if _is_variance(name) else value  # Rounding can undershoot.
        blended[name] = jnp.where(good & (momentum < 1), value, old[name])
    return _replaced(model_state, blended), count + good


def _is_variance(name: str) -> bool:
    return _STATISTIC.findall(name)[-1].lower() == "var"


class RecentBatches:
    """Some of the batches since the last evaluation. Each comes with its step's random key."""

    def __init__(self) -> None:
        self._kept: collections.deque[tuple[Tree, Any]] = collections.deque()

    def offer(self, batch: Tree, rng: Any, global_step: int) -> None:
        if self._kept and global_step % _STRIDE:
            return
        self._kept.append((batch, rng))
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(batch))
        while len(self._kept) > min(_MOST_BATCHES, max(_MOST_BYTES // size, 1)):
            self._kept.popleft()

    def take(self) -> list[tuple[Tree, Any]]:
        """Starts afresh, so that a run resumed from this evaluation keeps the same batches."""
        kept = list(self._kept)
        self._kept.clear()
        return kept
