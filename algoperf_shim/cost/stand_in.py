"""A stand-in workload with official parameter shapes and a free model, to isolate the update."""

import enum
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.ad_checkpoint import checkpoint_name

from submissions.core.workload import Batch, Params

from .. import spec
from ..spec import ForwardPassMode  # noqa: F401  The plugin looks for it beside a workload's class.
from .facts import Facts

GRADIENT = "stand_in_gradient"  # Marks, in a trace, the arrays that the backward pass delivers.


@jax.custom_vjp
def _free_loss(params: Params) -> jax.Array:
    """Returns zero, with a gradient that is the parameters themselves."""
    return jnp.zeros((), jnp.float32)


_free_loss.defvjp(
    lambda params: (_free_loss(params), params),
    lambda params, _: (jax.tree.map(lambda p: checkpoint_name(p, GRADIENT), params),),
)


class StandIn:
    """Imitates an official workload for the plugin, and counts the passes over the batch."""

    metrics_logger = None

    def __init__(self, facts: Facts) -> None:
        self.facts, self.passes = facts, 0
        self.step_hint = facts.step_hint
        self.max_allowed_runtime_sec = facts.max_allowed_runtime_sec
        self.eval_period_time_sec = facts.eval_period_time_sec
        types = {p.lower(): spec.ParameterType[str(row[0])] for p, row in facts.parameters.items()}
        self.model_params_types = unflatten_dict(types, "/")
        self.shapes = self.params(lambda shape: jax.ShapeDtypeStruct(shape, np.float32))

    def params(self, make: Callable[[tuple[int, ...]], object]) -> Params:
        """Returns a tree of the official parameters, each made from its shape by `make`."""
        rows = self.facts.parameters.items()
        return unflatten_dict({path: make(tuple(map(int, row[1:]))) for path, row in rows}, "/")

    def is_output_params(self, param_key: str) -> bool:
        """Returns whether a top-level key of the parameters names an output layer."""
        return param_key in self.facts.output_layers

    def model_fn(
        self,
        params: Params,
        batch: Batch,
        model_state: None,
        mode: enum.Enum,
        rng: jax.Array,
        update_batch_norm: bool,
        dropout_rate: float = 0.0,
    ) -> tuple[jax.Array, None]:
        """Counts a pass, and returns a loss that costs nothing to compute."""
        self.passes += 1
        return _free_loss(params), None

    def loss_fn(
        self, label_batch: object, logits_batch: jax.Array, mask_batch: None, label_smoothing: float
    ) -> dict[str, jax.Array]:
        """Returns the model's output as the loss of a single example."""
        return {"summed": logits_batch, "n_valid_examples": jnp.ones((), jnp.float32)}


def empty_batch(size: int) -> Batch:
    """Returns a batch that has a size and no real data."""
    return {"targets": np.zeros(size, np.int8)}
