"""A workload whose MLP is split over a (batch, model) mesh. Any submission trains it.

JAX_NUM_CPU_DEVICES=4 algoperf-shim run --workload=examples/tensor_parallel.py
"""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from algoperf_shim import param_utils
from algoperf_shim.workloads import digits
from submissions import sharding

# The first layer is split by columns and the second by rows, so one sum joins the two.
SPECS = {
    "up": {"kernel": P(None, "model"), "bias": P("model")},
    "down": {"kernel": P("model", None), "bias": P()},
    "head": {"kernel": P(), "bias": P()},
}
SIZES = {"up": (64, 256), "down": (256, 64), "head": (64, 10)}


def forward(params: Any, x: jax.Array) -> jax.Array:
    """Sees one shard of the batch, and one of each split weight."""
    up, down, head = params["up"], params["down"], params["head"]
    hidden = jax.nn.gelu(sharding.copy_to_shards(x, "model") @ up["kernel"] + up["bias"])
    x = x + sharding.sum_shards(hidden @ down["kernel"], "model") + down["bias"]
    return x @ head["kernel"] + head["bias"]


class TensorParallel(digits.Workload):
    """The data, the loss and the target are those of `digits`."""

    output_layer = "head"

    def __init__(self) -> None:
        super().__init__()
        self.mesh = sharding.make_mesh(model=2 if jax.device_count() % 2 == 0 else 1)

    def init_model_fn(self, rng: jax.Array) -> tuple[Any, None]:
        draw, keys = jax.nn.initializers.lecun_normal(), jax.random.split(rng, len(SIZES))
        params = {
            name: {"kernel": draw(key, size), "bias": np.zeros(size[1], np.float32)}
            for key, (name, size) in zip(keys, SIZES.items(), strict=True)
        }
        self._param_shapes = param_utils.jax_param_shapes(params)
        self._param_types = param_utils.jax_param_types(self._param_shapes)
        # The step keeps the weights where they are put here, and their optimizer state with them.
        places = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), SPECS)
        return jax.device_put(params, places), None

    def model_fn(self, params: Any, batch: Any, *_: Any, **__: Any) -> tuple[jax.Array, None]:
        rows = P("batch")
        model = jax.shard_map(forward, mesh=self.mesh, in_specs=(SPECS, rows), out_specs=rows)
        return model(params, batch["inputs"].reshape(-1, 64)), None
