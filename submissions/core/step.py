"""The step: the one training step that every submission shares, and its jit."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from ..optim.chains import clipped, leaf_squares
from ..optim.dtypes import cast_like, exact, is_half, remainders_of, widened, zero_remainders
from .averaging import average_of
from .gradients import Gradient, Objective, align, stays_finite
from .guard import guarded
from .scalers import scalers_of
from .schedule import echoed_rate, learning_rate
from .state import Carry, Metrics, TrainState
from .step_config import StepConfig
from .workload import Batch, ModelState, Params

T = TypeVar("T")


def train_step(
    config: StepConfig,
    state: TrainState,
    params: Params,
    model_state: ModelState,
    batch: Batch,
    rng: jax.Array,
    budget_used: jax.typing.ArrayLike | None = None,
    is_repeat: jax.typing.ArrayLike | None = None,
) -> tuple[TrainState, Params, ModelState, Metrics]:
    """Takes one step on one batch. It is a pure function, to be called under `jax.jit`.

    A step whose gradient or update is not finite, or whose batch is all masked, is only counted.
    `budget_used` is the share of the time that is spent, if the schedule is to follow the clock.
    `is_repeat` says that the batch is an echo, if `echo_limit` is set.
    """
    settings, layout, roles = config.settings, config.layout, config.roles
    spread = config.new_spread()
    if "repeats" in state:
        rate = echoed_rate(settings, config.timeline, state["step"], state["repeats"], budget_used)
    else:
        rate = learning_rate(settings, config.timeline, state["step"], budget_used)

    # The gradient of the mean loss, and its norm, which one bad entry is enough to spoil.
    gradient = _mean_loss_gradient(config, state, params, model_state, batch, rng)
    extra = _extra_arguments(config, gradient, params, model_state, batch, rng)
    model_state, new_model_state = align(model_state, gradient.model_state)
    squares = leaf_squares(gradient.grads)
    norm = jnp.sqrt(sum(squares))
    good = jnp.isfinite(norm) & (gradient.n_valid > 0) & stays_finite(model_state, new_model_state)

    def update(old: Carry) -> Carry:
        # Clip the gradient, then apply the optimizer's update.
        grads = layout.constrain_for_update(clipped(gradient.grads, norm, config.grad_clip), roles)
        weights = layout.constrain_for_update(exact(old.params, old.state.get("remainder")), roles)
        optimizer = config.optimizer(rate, old.state["step"], spread, rng, gradient.loss, norm)
        updates, optimizer_state = optimizer.update(grads, old.state["optimizer"], weights, **extra)
        weights = layout.constrain(optax.apply_updates(weights, updates))
        new_state = _after_update(config, old.state, optimizer_state, weights, gradient)
        if "repeats" in new_state and is_repeat is not None:
            new_state["repeats"] += jnp.asarray(is_repeat, jnp.int32)
        return Carry(new_state, cast_like(weights, params), new_model_state)

    new, applied, bad = guarded(config, good, rate, update, Carry(state, params, model_state))
    counted = _after_any_step(config, new.state, applied, norm, gradient)
    skips = counted["skipped"], counted["consecutive_skips"]
    report = gradient.loss, norm, rate, *skips, *scalers_of(settings).scale_to_log(state)
    vector = jnp.stack([jnp.asarray(number, jnp.float32) for number in report])
    metrics = Metrics(vector, jnp.stack(squares), bad, spread.idle_steps())
    return counted, new.params, new.model_state, metrics


def init_state(config: StepConfig, params: Params, rng: jax.Array | None = None) -> TrainState:
    """Returns the state for the first `train_step`. It shares no buffer with `params`."""
    settings, zero, weights = config.settings, jnp.zeros((), jnp.int32), widened(params)
    rate = learning_rate(settings, config.timeline, zero)
    optimizer = config.optimizer(rate, zero, config.new_spread(), rng)
    state = scalers_of(settings).with_initial_state(
        TrainState(
            step=zero, skipped=zero, consecutive_skips=zero, optimizer=optimizer.init(weights)
        )
    )
    if average := average_of(settings, config.timeline.horizon):
        state["average"] = average.init(weights)
    if settings.echo_limit:
        state["repeats"] = zero
    if any(map(is_half, jax.tree.leaves(params))):
        state["remainder"] = zero_remainders(params)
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
            # The config, state, parameters, model state, batch, random key, clock and echo.
            in_shardings=(replicated, state, weights, replicated, layout.batch, *[replicated] * 3),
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
        whole = layout.gather(cast_like(weights, params))
        gradient = objective.accumulated_gradient(whole, batch, model_state, rng)
        return gradient._replace(grads=layout.constrain_for_update(gradient.grads, config.roles))

    if own_rule := config.algorithm.gradient:
        return own_rule(settings, gradient_at, widened(params))
    return gradient_at(params)


def _extra_arguments(
    config: StepConfig,
    gradient: Gradient,
    params: Params,
    model_state: ModelState,
    batch: Batch,
    rng: jax.Array,
) -> dict[str, object]:
    """What a line search or a Hessian needs, under optax's names. Unused, it costs nothing."""

    def loss_at(weights: Params, obj_fn: object = None) -> jax.Array:
        """A line search passes it the extra arguments that the search does not take itself."""
        objective = Objective(config.workload, config.settings)
        whole = config.layout.gather(cast_like(weights, params))
        return objective.loss(objective.forward(whole, batch, model_state, rng)[0], batch)[0]

    return {"value": gradient.loss, "grad": gradient.grads, "value_fn": loss_at, "obj_fn": loss_at}


def _after_update(
    config: StepConfig,
    state: TrainState,
    optimizer_state: optax.OptState,
    weights: Params,
    gradient: Gradient,
) -> TrainState:
    """Advances what only a good step changes: the count, average, remainder and fp8 ranges."""
    state = scalers_of(config.settings).after_good_step(state, gradient.fp8_amax)
    state = {**state, "step": state["step"] + 1, "optimizer": optimizer_state}
    if average := average_of(config.settings, config.timeline.horizon):
        result = config.algorithm.result(config.settings, optimizer_state, weights)
        state["average"] = average.update(state["average"], result, state["step"])
    if "remainder" in state:
        rounded = cast_like(weights, config.layout.abstract_params)
        state["remainder"] = remainders_of(rounded, weights)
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
