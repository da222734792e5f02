"""A correct submission with a step of its own. The tests of `check` plant faults in copies."""

import jax
import jax.numpy as jnp
from algoperf import jax_sharding_utils, spec

HPARAMS = {"learning_rate": 0.1, "dropout_rate": 0.1, "label_smoothing": 0.1}


def get_batch_size(workload_name):
    return 64


def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    state = {"steps": jnp.zeros(()), "momentum": jax.tree.map(jnp.zeros_like, model_params)}
    return state, {}


def data_selection(workload, queue, state, params, model_state, hyperparameters, step, rng):
    return next(queue)


def step(workload, h, state, params, model_state, batch, rng):
    def loss(params):
        mode = spec.ForwardPassMode.TRAIN
        logits, new = workload.model_fn(
            params, batch, model_state, mode, rng, True, dropout_rate=h["dropout_rate"]
        )
        out = workload.loss_fn(batch["targets"], logits, batch["weights"], h["label_smoothing"])
        return out["summed"] / jnp.maximum(out["n_valid_examples"], 1), new

    grads, new_state = jax.grad(loss, has_aux=True)(params)
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, state["momentum"], grads)
    params = jax.tree.map(lambda p, m: p - h["learning_rate"] * m, params, momentum)
    return {"steps": state["steps"] + 1, "momentum": momentum}, params, new_state


jitted = jax.jit(step, static_argnums=0)


def update_params(workload, current_param_container, model_state, batch, rng, **given):
    h = given["hyperparameters"]._asdict() if given["hyperparameters"] else HPARAMS
    state, rest = given["optimizer_state"]
    carry = (state, current_param_container, model_state)
    if state["steps"].ndim:
        carry = jax.tree.map(lambda leaf: leaf[0], carry)
    batch = jax_sharding_utils.shard_along_batch_dim(batch)
    new, params, model_state = jitted(workload, h, *carry, batch, rng)
    return (new, rest), params, model_state


def prepare_for_eval(optimizer_state, current_param_container, model_state, **given):
    return optimizer_state, current_param_container, model_state
