"""A tiny regression whose gradients all have full rank, so rounding never chooses a basis.

The checkpoints in `released/` were written on this workload. Changing it invalidates them.
"""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from algoperf_shim import param_utils, spec

WIDTH = 16  # The least for which fp8 is used.


def make_batch(index, size=64):
    inputs, noise = np.random.RandomState(index).normal(size=(2, size, WIDTH)).astype(np.float32)
    return {"inputs": inputs, "targets": np.roll(inputs, 1, axis=1) + noise}


class Model(nn.Module):
    @nn.compact
    def __call__(self, x, update_batch_norm):
        init = nn.initializers.orthogonal()
        x = nn.Dense(WIDTH, use_bias=False, kernel_init=init)(x)
        x = nn.BatchNorm(use_running_average=not update_batch_norm, momentum=0.9)(x)
        return nn.Dense(WIDTH, kernel_init=init)(jnp.tanh(x))


class FullRank(spec.Workload):
    target_metric_name = "loss"
    validation_target_value = test_target_value = 0.0
    loss_type = spec.LossType.MEAN_SQUARED_ERROR
    num_train_examples = num_eval_train_examples = num_validation_examples = 64
    num_test_examples = None
    eval_batch_size = default_batch_size = 64
    train_mean, train_stddev = 0.0, 1.0
    max_allowed_runtime_sec = eval_period_time_sec = 10_000
    step_hint, eval_period_steps = 60, 12

    def has_reached_validation_target(self, eval_result):
        return eval_result["validation/loss"] < 0

    def has_reached_test_target(self, eval_result):
        return True

    def is_output_params(self, param_key):
        return param_key == "Dense_1"

    def init_model_fn(self, rng):
        variables = dict(_init(rng))
        params = variables.pop("params")
        self._param_shapes = param_utils.jax_param_shapes(params)
        self._param_types = param_utils.jax_param_types(self._param_shapes)
        return params, variables

    def model_fn(self, params, batch, model_state, mode, rng, update_batch_norm, dropout_rate=0.0):
        variables = {"params": params, **model_state}
        return Model().apply(variables, batch["inputs"], update_batch_norm, mutable=["batch_stats"])

    def loss_fn(self, label_batch, logits_batch, mask_batch=None, label_smoothing=0.0):
        losses = jnp.mean((logits_batch - label_batch) ** 2, axis=1)
        return {"summed": losses.sum(), "n_valid_examples": len(losses), "per_example": losses}

    def _build_input_queue(self, data_rng, split, data_dir, global_batch_size, **_):
        return (make_batch(index, global_batch_size) for index in itertools.count())

    def _eval_model_on_split(
        self, split, num_examples, global_batch_size, params, model_state, *_, **__
    ):
        return {"loss": float(_validation_loss(params, model_state))}


@jax.jit
def _init(rng):
    return Model().init(rng, jnp.zeros((1, WIDTH)), False)


@jax.jit
def _validation_loss(params, model_state):
    batch = make_batch(10**6)
    outputs = Model().apply({"params": params, **model_state}, batch["inputs"], False)
    return jnp.mean((outputs - batch["targets"]) ** 2)
