"""The loss and its gradient on one batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .harness import Tree, Workload, spec_of
from .settings import Settings


class Gradient(NamedTuple):
    """The result of one forward and backward pass."""

    loss: jax.Array
    grads: Tree
    n_valid: jax.Array
    model_state: Tree


def forward(
    workload: Workload, settings: Settings, params: Tree, batch: Tree, model_state: Tree, rng: Any
) -> tuple[Tree, Tree]:
    """The model in training mode. Returns its logits and its new state."""
    dropout = {} if settings.dropout_rate is None else {"dropout_rate": settings.dropout_rate}
    mode = spec_of(workload).ForwardPassMode.TRAIN
    return workload.model_fn(
        params, batch, model_state, mode, rng, update_batch_norm=True, **dropout
    )


def mean_gradient(
    workload: Workload, settings: Settings, params: Tree, batch: Tree, model_state: Tree, rng: Any
) -> Gradient:
    """The mean over the valid examples, or zero where there are none."""

    def mean_loss(params: Tree) -> tuple[jax.Array, tuple[jax.Array, Tree]]:
        logits, new_state = forward(workload, settings, params, batch, model_state, rng)
        loss = workload.loss_fn(
            label_batch=batch["targets"],
            logits_batch=logits,
            mask_batch=batch.get("weights"),
            label_smoothing=settings.label_smoothing,
        )
        n_valid = jnp.asarray(loss["n_valid_examples"], jnp.float32)
        # Dividing here, and not each gradient afterwards, saves a pass over the parameters.
        return loss["summed"] / jnp.where(n_valid > 0, n_valid, 1), (n_valid, new_state)

    (loss, (n_valid, new_state)), grads = jax.value_and_grad(mean_loss, has_aux=True)(params)
    return Gradient(loss, grads, n_valid, new_state)


def global_norm(tree: Tree) -> jax.Array:
    return jnp.sqrt(sum(jnp.sum(jnp.square(leaf)) for leaf in jax.tree.leaves(tree)))
