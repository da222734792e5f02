"""The step: the one training step that every submission shares, and its jit."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from .averaging import average_of
from .gradients import Gradient, Objective, align, stays_finite
from .scalers import scalers_of
from .schedule import learning_rate
from .state import Carry, Metrics, TrainState
from .step_config import StepConfig
from .workload import Batch, ModelState, Params

T = TypeVar("T")

_CLIP_EPSILON = 1e-6  # The reference's.


def train_step(
    config: StepConfig,
    state: TrainState,
    params: Params,
    model_state: ModelState,
    batch: Batch,
    rng: jax.Array,
    budget_used: jax.typing.ArrayLike | None = None,
) -> tuple[TrainState, Params, ModelState, Metrics]:
    """Takes one step on one batch. It is a pure function, to be called under `jax.jit`.

    A step whose gradient is not finite, or whose batch has no valid example, is only counted.
    `budget_used` is the share of the time that is spent, if the schedule is to follow the clock.
    """
    settings, layout, roles = config.settings, config.layout, config.roles
    spread = config.new_spread()
    rate = learning_rate(settings, config.timeline, state["step"], budget_used)

    # The gradient of the mean loss, and its norm, which one bad entry is enough to spoil.
    gradient = _mean_loss_gradient(config, state, params, model_state, batch, rng)
    model_state, new_model_state = align(model_state, gradient.model_state)
    norm = gradient.norm()
    good = jnp.isfinite(norm) & (gradient.n_valid > 0) & stays_finite(model_state, new_model_state)

    def update(old: Carry) -> Carry:
        # Clip the gradient, then apply the optimizer's update.
        clip = jnp.minimum(config.grad_clip / (norm + _CLIP_EPSILON), 1)
        grads = layout.constrain_for_update(jax.tree.map(lambda g: g * clip, gradient.grads), roles)
        weights = layout.constrain_for_update(old.params, roles)
        optimizer = config.optimizer(rate, old.state["step"], spread)
        updates, optimizer_state = optimizer.update(
            grads, old.state["optimizer"], weights, value=gradient.loss
        )
        new_params = layout.constrain(optax.apply_updates(weights, updates))
        new_state = _after_update(config, old.state, optimizer_state, new_params, gradient)
        return Carry(new_state, new_params, new_model_state)

    new = _apply_if(good, update, Carry(state, params, model_state), layout.is_on_cpu)
    counted = _after_any_step(config, new.state, good, norm, gradient)
    skips = counted["skipped"], counted["consecutive_skips"]
    report = gradient.loss, norm, rate, *skips, *scalers_of(settings).scale_to_log(state)
    vector = jnp.stack([jnp.asarray(number, jnp.float32) for number in report])
    return counted, new.params, new.model_state, Metrics(vector, spread.idle_steps())


def init_state(config: StepConfig, params: Params) -> TrainState:
    """Returns the state for the first `train_step`. It shares no buffer with `params`."""
    settings, zero = config.settings, jnp.zeros((), jnp.int32)
    rate = learning_rate(settings, config.timeline, zero)
    optimizer = config.optimizer(rate, zero, config.new_spread())
    state = scalers_of(settings).with_initial_state(
        TrainState(
            step=zero, skipped=zero, consecutive_skips=zero, optimizer=optimizer.init(params)
        )
    )
    if average := average_of(settings, config.timeline.horizon):
        state["average"] = average.init(params)
    # The explicit dtype drops weak types, which would change after one step and cost a compile.
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x), copy=True), state)


class Jitted(NamedTuple):
    init_state: jax.stages.Wrapped
    train_step: jax.stages.Wrapped


def jitted(config: StepConfig) -> Jitted:
    """Trials whose configs differ only in their traced values get the same functions."""
    return _jitted(jax.tree.structure(config), len(config.traced_values))


@functools.lru_cache(maxsize=16)
def _jitted(structure: jax.tree_util.PyTreeDef, value_count: int) -> Jitted:
    config = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct((value_count,), jnp.float32)])
    layout, initial_state = config.layout, own_copy(init_state)
    state = weights = replicated = layout.replicated
    if not layout.replicates_all:
        state = layout.for_state(jax.eval_shape(initial_state, config, layout.abstract_params))
        weights = layout.for_training()
    return Jitted(
        jax.jit(initial_state, out_shardings=state),
        jax.jit(
            own_copy(train_step),
            # The config, state, parameters, model state, batch, random key and clock.
            in_shardings=(replicated, state, weights, replicated, layout.batch, *[replicated] * 2),
            out_shardings=(state, weights, replicated, replicated),
            donate_argnums=(1, 2, 3),
        ),
    )


def own_copy(function: Callable[..., T]) -> Callable[..., T]:
    """JAX keeps what it compiled, and so each workload, for as long as the function lives."""
    return functools.wraps(function)(functools.partial(function))


def _mean_loss_gradient(
    config: StepConfig,
    state: TrainState,
    params: Params,
    model_state: ModelState,
    batch: Batch,
    rng: jax.Array,
) -> Gradient:
    """An algorithm such as SAM may take the gradient at other weights, and more than once."""
    settings, layout, scalers = config.settings, config.layout, scalers_of(config.settings)
    objective = Objective(
        config.workload,
        settings,
        scalers.loss_scale,
        state.get("loss_scale"),
        scalers.fp8_ranges(state),
    )

    def gradient_at(weights: Params) -> Gradient:
        gradient = objective.accumulated_gradient(layout.gather(weights), batch, model_state, rng)
        return gradient._replace(grads=layout.constrain_for_update(gradient.grads, config.roles))

    own_rule = config.algorithm.gradient
    return own_rule(settings, gradient_at, params) if own_rule else gradient_at(params)


def _apply_if(good: jax.Array, update: Callable[[Carry], Carry], old: Carry, branch: bool) -> Carry:
    """Returns `update(old)` in the dtypes of `old` if the step is good, and else `old`.

    On a CPU a branch is free and updates in place, where selecting copies the old state. An
    accelerator has to send a branch's condition to the host, which would then stop running ahead.
    """

    def updated(old: Carry) -> Carry:
        return jax.tree.map(lambda new, was: jnp.asarray(new, was.dtype), update(old), old)

    def select(new: jax.Array, was: jax.Array) -> jax.Array:
        return was if new is was else jnp.where(good, new, was)

    if branch:
        return jax.lax.cond(good, updated, lambda old: old, old)
    return jax.tree.map(select, updated(old), old)


def _after_update(
    config: StepConfig,
    state: TrainState,
    optimizer_state: optax.OptState,
    params: Params,
    gradient: Gradient,
) -> TrainState:
    """Advances what only a good step changes: the count, the average and the fp8 ranges."""
    state = scalers_of(config.settings).after_good_step(state, gradient.fp8_amax)
    state = {**state, "step": state["step"] + 1, "optimizer": optimizer_state}
    if average := average_of(config.settings, config.timeline.horizon):
        result = config.algorithm.result(config.settings, optimizer_state, params)
        state["average"] = average.update(state["average"], result, state["step"])
    return state


def _after_any_step(
    config: StepConfig, state: TrainState, good: jax.Array, norm: jax.Array, gradient: Gradient
) -> TrainState:
    """Advances what a skipped step changes too: the counts of skips and the loss scale."""
    state = scalers_of(config.settings).after_any_step(state, jnp.isfinite(norm), gradient.n_valid)
    return {
        **state,
        "skipped": state["skipped"] + jnp.where(good, 0, 1),
        "consecutive_skips": jnp.where(good, 0, state["consecutive_skips"] + 1),
    }
