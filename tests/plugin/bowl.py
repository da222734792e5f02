"""A noisy quadratic as a workload: the gradient is `noise + weights`, in any framework."""

import jax
import jax.numpy as jnp
import numpy as np

from algoperf_shim import param_utils

from ..support import Run
from ..toy import Toy

STEPS, RATE = 50, 0.01
SHAPES = {"bias": (8,), "square": (8, 8), "tall": (10, 6), "wide": (6, 10)}


def draw(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def start():
    return draw(STEPS + 1)


def gradient(step, weights):
    noise = draw(step)
    return {name: noise[name] + np.asarray(value) for name, value in weights.items()}


class Bowl(Toy):
    def init_model_fn(self, rng):
        self._param_types = param_utils.jax_param_types(param_utils.jax_param_shapes(start()))
        return start(), None

    def model_fn(self, params, batch, *_, **__):
        terms = (p * batch["targets"][name][0] + p * p / 2 for name, p in params.items())
        return sum(map(jnp.sum, terms)), None

    def loss_fn(self, logits_batch, **_):
        return {"summed": logits_batch, "n_valid_examples": 1}


def ours(name, **keys):
    """Returns the weights for evaluation, after 50 steps at a constant learning rate."""

    def batches(step):
        return {"targets": jax.tree.map(lambda x: np.stack([x] * jax.device_count()), draw(step))}

    keys = {"learning_rate": RATE, "schedule": "constant", "warmup_steps": 0, **keys}
    return Run(name, keys, Bowl(), batches).train(STEPS).prepare_for_eval().snapshot()[1]
