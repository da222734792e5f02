"""A user's own workload, written against `spec` alone: batch norm, dropout and a mask."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from algoperf_shim import param_utils, spec

TEACHER = np.random.default_rng(1).normal(size=(16, 4))


def make_batch(index, size=32):
    inputs = np.random.default_rng([2, index]).normal(size=(size, 16)).astype(np.float32)
    return {
        "inputs": inputs,
        "targets": (inputs @ TEACHER).argmax(-1).astype(np.int32),
        "weights": (np.arange(size) % 7 != 3).astype(np.float32),
    }


class Model(nn.Module):
    batch_norm: bool

    @nn.compact
    def __call__(self, x, update_batch_norm, keep):
        x = nn.Dense(32, use_bias=not self.batch_norm)(x)
        if self.batch_norm:
            x = nn.BatchNorm(use_running_average=not update_batch_norm, momentum=0.9)(x)
        x = jnp.tanh(nn.Dense(16)(jnp.tanh(x) * keep))
        return nn.Dense(4)(x)


class Toy(spec.Workload):
    target_metric_name = "loss"
    validation_target_value = test_target_value = 0.0
    loss_type = spec.LossType.SOFTMAX_CROSS_ENTROPY
    num_train_examples = num_eval_train_examples = num_validation_examples = 256
    num_test_examples = None
    eval_batch_size = 256
    train_mean, train_stddev = 0.0, 1.0
    max_allowed_runtime_sec = eval_period_time_sec = 1000
    step_hint = 100
    traces_rates = True

    def __init__(self, batch_norm=True):
        super().__init__()
        self.model = Model(batch_norm)
        self._init = jax.jit(lambda rng: self.model.init(rng, jnp.zeros((1, 16)), False, 1.0))

    def has_reached_validation_target(self, eval_result):
        return eval_result["validation/loss"] < self.validation_target_value

    def has_reached_test_target(self, eval_result):
        return True

    def is_output_params(self, param_key):
        return param_key == "Dense_2"

    def init_model_fn(self, rng):
        variables = dict(self._init(rng))
        params = variables.pop("params")
        self._param_shapes = param_utils.jax_param_shapes(params)
        self._param_types = param_utils.jax_param_types(self._param_shapes)
        return params, variables

    def model_fn(self, params, batch, model_state, mode, rng, update_batch_norm, dropout_rate=0.0):
        keep = 1.0
        if mode == spec.ForwardPassMode.TRAIN:
            shape = (len(batch["inputs"]), 32)
            keep = jnp.where(
                jax.random.bernoulli(rng, 1 - dropout_rate, shape), 1 / (1 - dropout_rate), 0
            )
        variables = {"params": params, **model_state}
        return self.model.apply(
            variables, batch["inputs"], update_batch_norm, keep, mutable=["batch_stats"]
        )

    def loss_fn(self, label_batch, logits_batch, mask_batch=None, label_smoothing=0.0):
        targets = optax.smooth_labels(jax.nn.one_hot(label_batch, 4), label_smoothing)
        losses = optax.softmax_cross_entropy(logits_batch, targets) * mask_batch
        return {"summed": losses.sum(), "n_valid_examples": mask_batch.sum(), "per_example": losses}

    def _build_input_queue(self, data_rng, split, data_dir, global_batch_size, **_):
        return (make_batch(index, global_batch_size) for index in itertools.count())

    def _eval_model_on_split(self, split, size, batch_size, params, model_state, rng, *_, **__):
        batch = make_batch(10**6, size)
        logits, _ = self.model_fn(params, batch, model_state, spec.ForwardPassMode.EVAL, rng, False)
        loss = self.loss_fn(batch["targets"], logits, batch["weights"])
        return {"loss": float(loss["summed"] / loss["n_valid_examples"])}
