"""The loss and its gradient on one batch."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .. import precision
from .harness import Tree, Workload, spec_of
from .settings import Settings


class Gradient(NamedTuple):
    """The result of one forward and backward pass. The gradients are float32, and unscaled."""

    loss: jax.Array
    grads: Tree
    n_valid: jax.Array
    model_state: Tree
    fp8_amax: jax.Array | None

    def norm(self) -> jax.Array:
        """The global norm."""
        return jnp.sqrt(sum(jnp.sum(jnp.square(leaf)) for leaf in jax.tree.leaves(self.grads)))


@dataclasses.dataclass(frozen=True)
class Objective:
    """The workload's mean loss, as a trial's settings and this step's scales make it."""

    workload: Workload
    settings: Settings
    loss_scale: jax.Array | None = None
    fp8_ranges: jax.Array | None = None

    def forward(self, params: Tree, batch: Tree, model_state: Tree, rng: Any) -> tuple[Tree, Tree]:
        """The model in training mode and in float32. Returns its logits and its new state."""
        rate = self.settings.dropout_rate
        dropout = {} if rate is None else {"dropout_rate": rate}
        mode = spec_of(self.workload).ForwardPassMode.TRAIN
        return self.workload.model_fn(
            params, batch, model_state, mode, rng, update_batch_norm=True, **dropout
        )

    def loss(self, logits: Tree, batch: Tree) -> tuple[jax.Array, jax.Array]:
        """The mean over the valid examples, or zero if there are none; and their number."""
        loss = self.workload.loss_fn(
            label_batch=batch["targets"],
            logits_batch=logits,
            mask_batch=batch.get("weights"),
            label_smoothing=self.settings.label_smoothing,
        )
        n_valid = jnp.asarray(loss["n_valid_examples"], jnp.float32)
        # Dividing here, and not each gradient afterwards, saves a pass over the parameters.
        return loss["summed"] / jnp.where(n_valid > 0, n_valid, 1), n_valid

    def gradient(self, params: Tree, batch: Tree, model_state: Tree, rng: Any) -> Gradient:
        scale = self.loss_scale

        def scaled_loss(params: Tree, ranges: Any) -> tuple[jax.Array, Any]:
            model = precision.autocast(self.forward, self.settings.precision, fp8_ranges=ranges)
            logits, new_state = model(params, batch, model_state, rng)
            loss, n_valid = self.loss(logits, batch)
            return loss if scale is None else loss * scale, (loss, n_valid, new_state)

        differentiate = jax.grad(scaled_loss, argnums=(0, 1), has_aux=True)
        (grads, amax), (loss, n_valid, new_state) = differentiate(params, self.fp8_ranges)
        if scale is not None:
            grads = jax.tree.map(lambda g: g * (1 / scale), grads)
        return Gradient(loss, grads, n_valid, new_state, amax)
