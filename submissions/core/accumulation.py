"""Takes a batch's gradient in several parts, to save memory."""

import logging
from typing import Any

import jax
import jax.numpy as jnp

from .fields import HyperparameterError
from .gradients import Gradient, Objective
from .harness import Tree
from .model_state import align

_LOG = logging.getLogger(__name__)


def accumulated_gradient(
    objective: Objective, params: Tree, batch: Tree, model_state: Tree, rng: Any
) -> Gradient:
    """Weights each part by its valid examples, so that uneven masks still give the batch's mean."""
    parts = _split(batch, objective.settings.grad_accumulation_steps)
    if parts is None:
        return objective.gradient(params, batch, model_state, rng)

    def add(total: Gradient, inputs: tuple[Tree, jax.Array]) -> tuple[Gradient, None]:
        part = objective.gradient(params, inputs[0], total.model_state, inputs[1])
        loss, grads = jax.tree.map(lambda t, x: t + part.n_valid * x, total[:2], part[:2])
        new_state = align(total.model_state, part.model_state)[1]
        amax = jax.tree.map(jnp.maximum, total.fp8_amax, part.fp8_amax)
        return Gradient(loss, grads, total.n_valid + part.n_valid, new_state, amax), None

    zero = jnp.zeros((), jnp.float32)
    grads, amax = jax.tree.map(jnp.zeros_like, (params, objective.fp8_ranges))
    keys = jax.random.split(rng, objective.settings.grad_accumulation_steps)
    total, _ = jax.lax.scan(add, Gradient(zero, grads, zero, model_state, amax), (parts, keys))
    factor = 1 / jnp.where(total.n_valid > 0, total.n_valid, 1)
    return total._replace(
        loss=total.loss * factor, grads=jax.tree.map(lambda g: g * factor, total.grads)
    )


def _split(batch: Tree, parts: int) -> Tree | None:
    """Stacks the parts along a new first axis, or gives `None` if the batch stays whole."""
    if parts == 1:
        return None
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(batch)}
    if len(sizes) > 1:
        _LOG.warning(
            "This batch has no common example axis, as with packed graphs, so it is taken in one "
            "part. The gradient is the same, but grad_accumulation_steps saves no memory."
        )
        return None
    (size,) = sizes.pop()
    if size % parts:
        raise HyperparameterError(
            f"grad_accumulation_steps ({parts}) must divide the batch size ({size})."
        )
    # Every `parts`-th example, so that each part is spread over the devices as the batch is.
    return jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batch)
