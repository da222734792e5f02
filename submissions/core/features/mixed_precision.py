"""Mixed precision: autocast of the model, loss scaling, and delayed fp8 scaling."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from ... import precision
from ..optional import StepFeature
from ..settings import Settings
from ..step import Gradient, Metrics, TrainState
from ..step_config import StepConfig
from ..workload import Batch, Logits, ModelState, Objective, Params

if TYPE_CHECKING:
    from ..optional import GradientFn


class MixedPrecision(StepFeature):
    """Its scales sit beside the optimizer's state, out of reach of clipping and averaging."""

    def initial_state(self, config: StepConfig, params: Params) -> TrainState:
        return initial_scales(config.settings)

    def wrap_gradient(self, inner: GradientFn, config: StepConfig, state: TrainState) -> GradientFn:
        settings, loss_scale = config.settings, _loss_scale_of(config.settings)

        def in_low_precision(
            objective: Objective,
            params: Params,
            model_state: ModelState,
            batch: Batch,
            rng: jax.Array,
        ) -> Gradient:
            # Each fp8 operand's largest magnitude comes back as the derivative by its range.
            def forward(
                params_and_ranges: Params, batch: Batch, model_state: ModelState, rng: jax.Array
            ) -> tuple[Logits, ModelState]:
                params, ranges = params_and_ranges
                model = precision.autocast(objective.forward, settings.precision, fp8_ranges=ranges)
                return model(params, batch, model_state, rng)

            def loss(logits: Logits, batch: Batch) -> tuple[jax.Array, jax.Array]:
                value, n_valid = objective.loss(logits, batch)
                if loss_scale:
                    value = _scale_gradient(value, loss_scale.value(state["loss_scale"]))
                return value, n_valid

            params_and_ranges = params, fp8_ranges(settings, state)
            gradient = inner(Objective(forward, loss), params_and_ranges, model_state, batch, rng)
            grads, amax = gradient.grads
            if loss_scale:
                grads = loss_scale.unscale(state["loss_scale"], grads)
            return gradient._replace(grads=grads, fp8_amax=amax)

        return in_low_precision

    def after_step(
        self,
        config: StepConfig,
        state: TrainState,
        metrics: Metrics,
        gradient: Gradient,
        grad_norm: jax.Array,
    ) -> tuple[TrainState, Metrics]:
        def updated(key: str, new: dict[str, jax.Array], condition: jax.Array) -> TrainState:
            chosen = jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, state[key])
            return {**state, key: chosen}

        if (delayed := _delayed_scaling_of(config.settings)) and gradient.fp8_amax is not None:
            new = delayed.update(state["fp8"], gradient.fp8_amax)
            state = updated("fp8", new, condition=state["consecutive_skips"] == 0)
        if loss_scale := _loss_scale_of(config.settings):
            used = loss_scale.value(state["loss_scale"])
            metrics = metrics._replace(vector=jnp.append(metrics.vector, used))
            # A batch without a valid example says nothing about the scale.
            new = loss_scale.update(state["loss_scale"], jnp.isfinite(grad_norm))
            state = updated("loss_scale", new, condition=gradient.n_valid > 0)
        return state, metrics


def _scale_gradient(loss: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns the loss as it is, but multiplies its gradient. Optax's takes no traced scale."""
    return jax.lax.stop_gradient(loss) + _only_gradient(scale * loss)


@jax.custom_jvp
def _only_gradient(x: jax.Array) -> jax.Array:
    """Returns zero, with the gradient of `x`. The difference `x - stop_gradient(x)` can be NaN."""
    return jnp.zeros_like(x)


_only_gradient.defjvps(lambda tangent, _result, _x: tangent)


def initial_scales(settings: Settings) -> TrainState:
    """Returns the first states of the loss scale and of delayed fp8 scaling, where they are on."""
    loss_scale, delayed = _loss_scale_of(settings), _delayed_scaling_of(settings)
    return {
        "loss_scale": loss_scale.init() if loss_scale else {},
        "fp8": delayed.init() if delayed else {},
    }


def fp8_ranges(settings: Settings, state: TrainState) -> jax.Array | None:
    """Returns the ranges that delayed scaling gives the fp8 operands, or `None` without it."""
    delayed = _delayed_scaling_of(settings)
    return delayed.ranges(state["fp8"]) if delayed else None


def _loss_scale_of(settings: Settings) -> precision.LossScale | None:
    default = precision.DynamicLossScale() if settings.precision == "float16" else None
    return settings.loss_scale or default


def _delayed_scaling_of(settings: Settings) -> precision.DelayedScaling | None:
    if not precision.Policy(settings.precision).is_fp8 or settings.fp8_scaling != "delayed":
        return None
    return precision.DelayedScaling(
        settings.fp8_amax_history, settings.fp8_margin, settings.fp8_update_interval
    )
