"""A model whose roles and state the first release had otherwise: experts, and a bfloat16 bias."""

import jax.numpy as jnp
import numpy as np
from full_rank import WIDTH, FullRank, make_batch

from algoperf_shim import param_utils


def forward(params, x):
    x = jnp.tanh(x @ params["experts"].reshape(WIDTH, WIDTH))
    return x @ params["decoder"]["lm_head"]["kernel"] + params["bias"].astype("f")[None]


class OddModel(FullRank):
    def init_model_fn(self, rng):
        experts, head = np.random.RandomState(0).normal(0, 0.25, (2, WIDTH, WIDTH)).astype("f")
        params = {
            "experts": jnp.array(experts.reshape(2, -1, WIDTH)),
            "decoder": {"lm_head": {"kernel": jnp.array(head)}},
            "bias": jnp.zeros(WIDTH, jnp.bfloat16),
        }
        self._param_shapes = param_utils.jax_param_shapes(params)
        self._param_types = param_utils.jax_param_types(self._param_shapes)
        return params, None

    def model_fn(self, params, batch, *_, **__):
        return forward(params, batch["inputs"]), None

    def _eval_model_on_split(self, split, num_examples, global_batch_size, params, *_, **__):
        batch = make_batch(10**6)
        return {"loss": float(jnp.mean((forward(params, batch["inputs"]) - batch["targets"]) ** 2))}
