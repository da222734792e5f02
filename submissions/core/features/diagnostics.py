"""Measures the layers and the optimizer on the steps that are logged.

These are small programs of their own, queued around the step, so the other steps pay nothing.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...optim.dtypes import compensated
from ...optim.paths import named_leaves
from ..step import Carry, Metrics, releasable, squared_norms
from ..step_config import StepConfig
from ..workload import Params


@dataclasses.dataclass(frozen=True)
class LayerNorms:
    """Each parameter's squared norms. They stay on the device until `read` is called."""

    weights_and_updates: jax.Array
    grads: jax.Array | None
    paths: tuple[str, ...]

    def read(self) -> dict[str, float]:
        """Returns the columns of the log."""
        norms = np.sqrt([*np.asarray(self.weights_and_updates), np.asarray(self.grads)])
        columns = {}
        for path, (weight, update, gradient) in zip(self.paths, norms.T.tolist(), strict=True):
            columns[f"layer/{path}/weight_norm"] = weight
            columns[f"layer/{path}/grad_norm"] = gradient
            columns[f"layer/{path}/update_norm"] = update
            if weight:
                columns[f"layer/{path}/update_ratio"] = update / weight
        return columns


jax.tree_util.register_dataclass(
    LayerNorms, data_fields=["weights_and_updates", "grads"], meta_fields=["paths"]
)


class Diagnostics:
    """Gives a logged step's `layer/` and `optimizer/` columns."""

    def __init__(self, config: StepConfig) -> None:
        self._config = config
        self._paths = tuple(leaf.path for leaf in named_leaves(config.layout.abstract_params))
        self._before: Params | None = None

    def keep_weights(self, carry: Carry) -> None:
        """Copies the weights before a step that logs the layers, since the step overwrites them."""
        self._before = _copy_weights(carry.params, carry.state.get("remainder"))

    def measure(self, carry: Carry, metrics: Metrics) -> dict[str, Any]:
        """Returns the columns for `Monitor.record`. Call it after the step."""
        config, before, self._before = self._config, self._before, None
        if before is None and config.submission.metrics is None:
            return {}
        opt_state = carry.state["optimizer"] if config.submission.metrics else None
        measure = _jitted(jax.tree.structure(config))
        squares, scalars = measure(
            config, before, carry.params, carry.state.get("remainder"), opt_state
        )
        columns: dict[str, Any] = {f"optimizer/{name}": value for name, value in scalars.items()}
        if squares is not None:
            columns["layer"] = LayerNorms(squares, metrics.squared_grad_norms, self._paths)
        return columns


@jax.jit
def _copy_weights(params: Params, compensation: Params | None) -> Params:
    return jax.tree.map(jnp.copy, compensated(params, compensation))


@functools.lru_cache(maxsize=16)
def _jitted(config_structure: jax.tree_util.PyTreeDef) -> jax.stages.Wrapped:
    return jax.jit(releasable(_measure))


def _measure(
    config: StepConfig,
    before: Params | None,
    params: Params,
    compensation: Params | None,
    opt_state: Any,
) -> tuple[jax.Array | None, dict[str, jax.Array]]:
    weights, squares, scalars = compensated(params, compensation), None, {}
    if before is not None:
        change = jax.tree.map(jnp.subtract, weights, before)
        squares = jnp.array([squared_norms(before), squared_norms(change)])
    if metrics := config.submission.metrics:
        for name, value in metrics(config.settings, opt_state, weights).items():
            if jnp.size(value) != 1:
                raise ValueError(
                    f"`metrics` gave {name!r} the shape {jnp.shape(value)}, but only single "
                    "numbers can be logged. Take its mean or its norm."
                )
            scalars[name] = jnp.asarray(value, jnp.float32).reshape(())
    return jax.lax.with_sharding_constraint((squares, scalars), config.layout.replicated)
