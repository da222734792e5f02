"""Ghost batch norm (Hoffer et al. 2017, arXiv 1705.08741)."""

import jax
import jax.numpy as jnp

from ..workload import Batch, Forward, Logits, ModelState, Params
from .batches import example_count, has_statistics


def with_ghost_batch_norm(forward: Forward, largest: int) -> Forward:
    """Runs the model side by side on equal ghost batches of at most `largest` examples.

    A ghost batch holds neighbouring examples, so no statistics cross between devices. The batch
    stays whole if the model keeps no statistics, if the batch or the logits have no common example
    axis, or if equal ghost batches would be under half that size.
    """

    def in_ghost_batches(
        params: Params, batch: Batch, model_state: ModelState, rng: jax.Array
    ) -> tuple[Logits, ModelState]:
        size = example_count(batch) or 0
        divisors = (n for n in range(largest // 2 + 1, largest + 1) if size % n == 0)
        ghost_size = max(divisors, default=size)
        if size <= largest or ghost_size == size or not has_statistics(model_state):
            return forward(params, batch, model_state, rng)

        ghosts = jax.tree.map(lambda x: x.reshape(-1, ghost_size, *x.shape[1:]), batch)
        rngs = jax.random.split(rng, size // ghost_size)
        on_each = jax.vmap(lambda ghost, rng: forward(params, ghost, model_state, rng))
        logits, states = on_each(ghosts, rngs)
        if any(x.shape[1:2] != (ghost_size,) for x in jax.tree.leaves(logits)):
            return forward(params, batch, model_state, rng)
        logits = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), logits)
        return logits, jax.tree.map(_mean_over_ghosts, states)

    return in_ghost_batches


def _mean_over_ghosts(x: jax.Array) -> jax.Array:
    return jnp.mean(x, 0) if jnp.issubdtype(x.dtype, jnp.inexact) else x[0]
