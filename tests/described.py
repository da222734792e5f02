"""An official workload's parameters, as shapes, under a loss whose gradient is nearly free."""

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from algoperf_shim import spec

from .toy import Toy


class Described(Toy):
    def __init__(self, facts):
        super().__init__()
        self.outputs, self.step_hint = facts["output_keys"], facts["step_hint"]
        rows = facts["params"]
        self.params = unflatten_dict(
            {p: jax.ShapeDtypeStruct(s, np.float32) for p, s, _ in rows}, "/"
        )
        self._param_types = unflatten_dict(
            {p.lower(): spec.ParameterType[t] for p, _, t in rows}, "/"
        )

    def is_output_params(self, param_key):
        if isinstance(self.outputs, str):
            raise AttributeError(self.outputs)
        return param_key in self.outputs

    def model_fn(self, params, batch, *_, **__):
        return sum(jnp.sum(p * p) for p in jax.tree.leaves(params)), None

    def loss_fn(self, logits_batch, **_):
        return {"summed": logits_batch, "n_valid_examples": 1}
