"""Gradient accumulation: takes each batch in microbatches, to save memory."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from ...optim.trees import widened
from ..hyperparameters import HyperparameterError
from ..optional import StepFeature
from ..step import Gradient, TrainState
from ..step_config import StepConfig
from ..workload import Batch, ModelState, Objective, Params, align_model_states
from .batches import example_count

if TYPE_CHECKING:
    from ..optional import GradientFn

_LOG = logging.getLogger(__name__)


class GradientAccumulation(StepFeature):
    """Weights each microbatch by its valid examples, so any mask still gives the batch's mean."""

    def wrap_gradient(self, inner: GradientFn, config: StepConfig, state: TrainState) -> GradientFn:
        count = config.static_settings.grad_accumulation_steps

        def accumulated(
            objective: Objective,
            params: Params,
            model_state: ModelState,
            batch: Batch,
            rng: jax.Array,
        ) -> Gradient:
            if (microbatches := _split(batch, count)) is None:
                return inner(objective, params, model_state, batch, rng)

            def add(total: Gradient, inputs: tuple[Batch, jax.Array]) -> tuple[Gradient, None]:
                microbatch, rng = inputs
                part = inner(objective, params, total.model_state, microbatch, rng)
                return Gradient(
                    loss=total.loss + part.n_valid * part.loss,
                    grads=jax.tree.map(lambda t, g: t + part.n_valid * g, total.grads, part.grads),
                    n_valid=total.n_valid + part.n_valid,
                    model_state=align_model_states(total.model_state, part.model_state)[1],
                    fp8_amax=jax.tree.map(jnp.maximum, total.fp8_amax, part.fp8_amax),
                ), None

            zero = jnp.zeros((), jnp.float32)
            nothing = Gradient(
                loss=zero,
                grads=jax.tree.map(jnp.zeros_like, widened(params)),
                n_valid=zero,
                model_state=model_state,
                fp8_amax=_zero_amax(config, state),
            )
            total, _ = jax.lax.scan(add, nothing, (microbatches, jax.random.split(rng, count)))
            factor = 1 / jnp.where(total.n_valid > 0, total.n_valid, 1)
            grads = jax.tree.map(lambda g: g * factor, total.grads)
            return total._replace(loss=total.loss * factor, grads=grads)

        return accumulated


def _zero_amax(config: StepConfig, state: TrainState) -> jax.Array | None:
    """Under delayed fp8 scaling, a pass also returns each operand's largest magnitude."""
    if not state.get("fp8"):
        return None
    from .mixed_precision import fp8_ranges

    return jax.tree.map(jnp.zeros_like, fp8_ranges(config.settings, state))


def _split(batch: Batch, count: int) -> Batch | None:
    """Stacks the microbatches along a new first axis, or gives `None` if the batch stays whole."""
    if (size := example_count(batch)) is None:
        _LOG.warning(
            "This batch has no common example axis, as with packed graphs, so it is taken in one "
            "part. The gradient is the same, but grad_accumulation_steps saves no memory."
        )
        return None
    if size % count:
        raise HyperparameterError(
            f"grad_accumulation_steps ({count}) must divide the batch size ({size})."
        )
    # Taking every `count`-th example leaves each microbatch sharded as the batch is.
    return jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
