"""Losses in the form that `Workload.loss_fn` returns."""

from typing import Any

import jax
import jax.numpy as jnp
import optax


def summed(per_example: jax.Array, mask: jax.Array | None) -> dict[str, Any]:
    """A mask with fewer axes than the losses applies to all that follow."""
    if mask is None:
        mask = jnp.ones(())
    mask = mask.reshape(mask.shape + (1,) * (per_example.ndim - mask.ndim))
    mask = jnp.broadcast_to(mask, per_example.shape)
    masked = per_example * mask
    return {"summed": masked.sum(), "n_valid_examples": mask.sum(), "per_example": masked}


def cross_entropy(labels: jax.Array, logits: jax.Array, label_smoothing: float) -> jax.Array:
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), label_smoothing)
    return -jnp.sum(targets * jax.nn.log_softmax(logits), axis=-1)
