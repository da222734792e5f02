"""The cheapest workload: a linear fit without dropout, whose evaluation hashes the weights."""

import itertools
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from algoperf_shim import param_utils, spec

TEACHER = np.arange(32, dtype=np.float32).reshape(8, 4) / 16 - 1


class Line(spec.Workload):
    target_metric_name = "loss"
    validation_target_value = test_target_value = 0.0
    loss_type = spec.LossType.MEAN_SQUARED_ERROR
    num_train_examples = num_eval_train_examples = num_validation_examples = 256
    num_test_examples = None
    eval_batch_size, default_batch_size = 256, 16
    train_mean, train_stddev = 0.0, 1.0
    max_allowed_runtime_sec = eval_period_time_sec = 1000
    step_hint, eval_period_steps = 40, 5
    teacher = TEACHER

    def has_reached_validation_target(self, eval_result):
        return eval_result["validation/loss"] < self.validation_target_value

    def has_reached_test_target(self, eval_result):
        return True

    def is_output_params(self, param_key):
        return False

    def init_model_fn(self, rng):
        params = {"Dense_0": {"kernel": jax.device_put(np.zeros((8, 4), np.float32))}}
        self._param_shapes = param_utils.jax_param_shapes(params)
        self._param_types = param_utils.jax_param_types(self._param_shapes)
        return params, None

    def model_fn(self, params, batch, model_state, mode, rng, update_batch_norm):
        return batch["inputs"] @ params["Dense_0"]["kernel"], model_state

    def loss_fn(self, label_batch, logits_batch, mask_batch=None, label_smoothing=0.0):
        losses = jnp.square(logits_batch - label_batch).mean(-1)
        count = jnp.float32(len(losses))
        return {"summed": losses.sum(), "n_valid_examples": count, "per_example": losses}

    def _build_input_queue(self, data_rng, split, data_dir, global_batch_size, **_):
        rng = np.random.default_rng(np.asarray(data_rng).tolist())
        for _ in itertools.count():
            inputs = rng.standard_normal((global_batch_size, 8), np.float32)
            noise = rng.standard_normal((global_batch_size, 4), np.float32)
            yield {"inputs": inputs, "targets": inputs @ self.teacher + noise / 2}

    def _eval_model_on_split(self, split, size, batch_size, params, *_, **__):
        kernel = np.asarray(params["Dense_0"]["kernel"])
        with np.errstate(all="ignore"):
            loss = float(np.square(kernel - self.teacher).mean())
        return {"loss": loss, "hash": zlib.crc32(kernel.tobytes())}
