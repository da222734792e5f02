"""The trial: measures the layers and the optimizer, on the steps that are logged.

These are small programs of their own, queued around the step, so the other steps pay nothing.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..optim.chains import leaf_squares
from ..optim.dtypes import exact
from .programs import own_copy
from .state import Carry, Metrics
from .step_config import StepConfig
from .workload import Params


class Readings(NamedTuple):
    """They stay on the device until `columns` is called."""

    squares: jax.Array | None = None  # Of each weight before the step, and of its change.
    scalars: dict[str, jax.Array] | None = None

    def columns(self, paths: Sequence[str], metrics: Metrics) -> Iterator[tuple[str, float]]:
        for name, value in (self.scalars or {}).items():
            yield f"optimizer/{name}", float(value)
        if self.squares is None:
            return
        norms = np.sqrt([*np.asarray(self.squares), np.asarray(metrics.grad_squares)])
        for path, (weight, update, gradient) in zip(paths, norms.T.tolist(), strict=True):
            yield f"layer/{path}/weight_norm", weight
            yield f"layer/{path}/grad_norm", gradient
            yield f"layer/{path}/update_norm", update
            if weight:
                yield f"layer/{path}/update_ratio", update / weight


@jax.jit
def copy_of_weights(params: Params, remainders: Params | None) -> Params:
    """The step overwrites its weights, so their change can only be measured against a copy."""
    return jax.tree.map(jnp.copy, exact(params, remainders))


def readings_of(config: StepConfig, before: Params | None, carry: Carry) -> Readings:
    """Call it after the step. `before` is from `copy_of_weights`, if the layers are wanted."""
    if before is None and config.algorithm.metrics is None:
        return Readings()
    state = carry.state["optimizer"] if config.algorithm.metrics else None
    measure = _jitted(jax.tree.structure(config))
    return measure(config, before, carry.params, carry.state["remainder"], state)


@functools.lru_cache(maxsize=16)
def _jitted(config_structure: jax.tree_util.PyTreeDef) -> jax.stages.Wrapped:
    return jax.jit(own_copy(_measure))


def _measure(
    config: StepConfig,
    before: Params | None,
    params: Params,
    remainders: Params | None,
    optimizer_state: optax.OptState,
) -> Readings:
    weights, squares, scalars = exact(params, remainders), None, {}
    if before is not None:
        change = jax.tree.map(jnp.subtract, weights, before)
        squares = jnp.array([leaf_squares(before), leaf_squares(change)])
    if config.algorithm.metrics:
        for name, value in config.algorithm.metrics(
            config.settings, optimizer_state, weights
        ).items():
            if jnp.size(value) != 1:
                raise ValueError(
                    f"`metrics` gave {name!r} the shape {jnp.shape(value)}, but only single "
                    "numbers can be logged. Take its mean or its norm."
                )
            scalars[name] = jnp.asarray(value, jnp.float32).reshape(())
    return jax.lax.with_sharding_constraint(Readings(squares, scalars), config.layout.replicated)
