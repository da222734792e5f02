"""NAdamW built the way the official baseline is, as a yardstick.

Its hyperparameters are constants inside a static argument, its optimizer state starts off the mesh,
its jit is made anew at each call, and it has no guard.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from algoperf_shim import spec
from submissions import optim, sharding


def init_optimizer_state(workload: Any, params: Any, model_state: Any, h: Any, rng: Any) -> Any:
    """Returns the optimizer's state and its update function."""
    warmup = int(h.warmup_factor * workload.step_hint)
    schedule = optax.warmup_cosine_decay_schedule(0.0, h.learning_rate, warmup, workload.step_hint)
    optimizer = optax.chain(
        optim.scale_by_nadam(1 - h.one_minus_beta1, h.beta2),
        optax.add_decayed_weights(h.weight_decay),
        optax.scale_by_learning_rate(schedule),
    )
    return optimizer.init(jax.tree.map(lambda p: jnp.zeros(p.shape), params)), optimizer.update


def train_step(
    workload: Any, update: Any, carry: Any, batch: Any, rng: Any, smoothing: Any, dropout: Any
) -> Any:
    """Takes one step, and returns the new carry, the loss and the gradient's norm."""
    state, params, model_state = carry

    def summed(params: Any) -> Any:
        mode = spec.ForwardPassMode.TRAIN
        logits, new_state = workload.model_fn(params, batch, model_state, mode, rng, True, dropout)
        loss = workload.loss_fn(batch["targets"], logits, batch.get("weights"), smoothing)
        return loss["summed"], (loss["n_valid_examples"], new_state)

    (loss, (count, model_state)), grads = jax.value_and_grad(summed, has_aux=True)(params)
    grads = jax.tree.map(lambda g: g / count, grads)
    norm = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(grads)))
    updates, state = update(grads, state, params)
    return (state, optax.apply_updates(params, updates), model_state), loss / count, norm


def jitted() -> Any:
    """Returns a new jit of `train_step`."""
    whole = sharding.replicated()
    return jax.jit(
        train_step,
        static_argnums=(0, 1),
        donate_argnums=2,
        in_shardings=(whole, sharding.batch_sharded(), whole, whole, whole),
        out_shardings=whole,
    )


def update_params(*, workload: Any, optimizer_state: Any, hyperparameters: Any, **kw: Any) -> Any:
    """Takes one step, as the official API asks."""
    state, update = optimizer_state
    carry = (state, kw["current_param_container"], kw["model_state"])
    numbers = (hyperparameters.label_smoothing, hyperparameters.dropout_rate)
    carry, _, _ = jitted()(workload, update, carry, kw["batch"], kw["rng"], *numbers)
    return (carry[0], update), *carry[1:]
