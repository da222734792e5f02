"""A workload of given weights and a function, with a squared error."""

import jax
import jax.numpy as jnp

from ..toy import Toy


class Plain(Toy):
    def __init__(self, params, apply):
        super().__init__()
        self._params, self._apply, self._param_types = params, apply, {}

    def init_model_fn(self, rng):
        return jax.tree.map(jnp.array, self._params), None

    def is_output_params(self, param_key):
        return False

    def model_fn(self, params, batch, model_state, mode, rng, update_batch_norm):
        return self._apply(params, batch["inputs"]), None

    def loss_fn(self, label_batch, logits_batch, **_):
        return {"summed": squared_error(logits_batch, label_batch), "n_valid_examples": 1}


def squared_error(outputs, targets):
    return jnp.mean((outputs.astype(targets.dtype) - targets) ** 2)
