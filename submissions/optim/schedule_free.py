"""AdamW with averaging in place of a decaying rate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ._common import Scalar, Tree, ema, ema_weight, square, zero_count, zeros_like


class ScheduleFreeState(NamedTuple):
    steps: jax.Array
    top_rate: jax.Array
    weight_sum: jax.Array
    z: Tree
    nu: Tree


def schedule_free_adamw(
    learning_rate: Scalar | optax.Schedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: optax.GradientTransformation | Scalar = 0.0,
) -> optax.GradientTransformation:
    """Schedule-free AdamW (Defazio et al. 2024, arXiv 2405.15682).

    The iterate z takes Adam steps without momentum; x averages z with weights that go as the
    squared rate; and the parameters are y = b1 x + (1 - b1) z, where gradients and decay are taken.
    Evaluate x, from `schedule_free_eval_params`. `b1` must be above 0, since x is not stored.

    `weight_decay` is a number, or a stateless transformation that adds the decay to a direction.
    """
    decay: Tree = weight_decay
    if not hasattr(decay, "update"):
        decay = optax.add_decayed_weights(decay)

    def init(params: Tree) -> ScheduleFreeState:
        z = jax.tree.map(jnp.copy, params)  # Sharing their buffers would break donation.
        return ScheduleFreeState(zero_count(), jnp.zeros(()), jnp.zeros(()), z, zeros_like(params))

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        if params is None:
            raise ValueError(
                "schedule_free_adamw needs the parameters: update(grads, state, params)."
            )
        rate = learning_rate(state.steps) if callable(learning_rate) else learning_rate
        steps, top_rate = state.steps + 1, jnp.maximum(state.top_rate, rate)
        weight_sum = state.weight_sum + top_rate**2
        share = top_rate**2 / jnp.where(weight_sum > 0, weight_sum, 1)  # A warm-up starts at 0.

        nu, unbias = ema(state.nu, square(grads), b2), 1 / ema_weight(b2, steps)
        direction = jax.tree.map(lambda g, v: g / (jnp.sqrt(v * unbias) + eps), grads, nu)
        direction, _ = decay.update(direction, decay.init(params), params)
        z = jax.tree.map(lambda z, d: (z - rate * d).astype(z.dtype), state.z, direction)
        reach = rate * (1 - b1 * (1 - share))
        updates = jax.tree.map(
            lambda y, z, d: share * (z - y) - reach * d, params, state.z, direction
        )
        return updates, ScheduleFreeState(steps, top_rate, weight_sum, z, nu)

    return optax.GradientTransformation(init, update)


def schedule_free_eval_params(state: ScheduleFreeState, params: Tree, b1: Scalar = 0.9) -> Tree:
    """The average x. Batch-norm statistics gathered during training belong to y, not to it."""
    return jax.tree.map(lambda y, z: y + (1 - b1) / b1 * (y - z), params, state.z)
