"""The step: the one training step that every submission shares."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ..optim.chains import clipped, leaf_squares
from ..optim.dtypes import cast_like, exact, remainders_of, widened, zero_remainders
from ..optim.trees import as_float, zero_count
from .averaging import average_of
from .gradients import Gradient, Objective, align, stays_finite
from .guard import guarded
from .scalers import scalers_of
from .schedule import echoed_rate, learning_rate
from .state import Carry, Metrics, TrainState
from .step_config import StepConfig
from .workload import Batch, ModelState, Params


def train_step(
    config: StepConfig,
    state: TrainState,
    params: Params,
    model_state: ModelState,
    batch: Batch,
    rng: jax.Array,
    budget_used: ArrayLike | None = None,
    is_repeat: ArrayLike | None = None,
) -> tuple[TrainState, Params, ModelState, Metrics]:
    """Takes one step on one batch. It is a pure function, to be called under `jax.jit`.

    A step whose gradient or update is not finite, or whose batch is all masked, is only counted.
    `budget_used` is the share of the time that is spent, if the schedule is to follow the clock.
    `is_repeat` says that the batch is an echo.
    """
    gradient = gradient_step(config, state, params, model_state, batch, rng)
    carry = state, params, model_state
    return update_step(config, *carry, gradient, batch, rng, budget_used, is_repeat)


def gradient_step(
    config: StepConfig,
    state: TrainState,
    params: Params,
    model_state: ModelState,
    batch: Batch,
    rng: jax.Array,
) -> Gradient:
    """The gradient of the mean loss. SAM takes it at other weights, and more than once."""
    settings, layout, scalers = config.settings, config.layout, scalers_of(config.settings)
    scaling = scalers.loss_scale, state["loss_scale"], scalers.fp8_ranges(state)
    objective = Objective(config.workload, settings, *scaling)

    def gradient_at(weights: Params) -> Gradient:
        whole = layout.gather(cast_like(weights, params))
        gradient = objective.accumulated_gradient(whole, batch, model_state, rng)
        return gradient._replace(grads=layout.gather(gradient.grads))

    return config.algorithm.gradient_of(settings, gradient_at, widened(params))


def update_step(
    config: StepConfig,
    state: TrainState,
    params: Params,
    model_state: ModelState,
    gradient: Gradient,
    batch: Batch,
    rng: jax.Array,
    budget_used: ArrayLike | None = None,
    is_repeat: ArrayLike | None = None,
) -> tuple[TrainState, Params, ModelState, Metrics]:
    """The rest of the step: the gradient's norm, its clipping and the update."""
    settings, layout, roles = config.settings, config.layout, config.roles
    spread = config.new_spread()
    rate = echoed_rate(settings, config.timeline, state["step"], state["repeats"], budget_used)
    grads = layout.constrain_for_update(gradient.grads, roles)
    squares = leaf_squares(grads)
    norm = jnp.sqrt(sum(squares))  # One bad entry is enough to spoil it.
    model_state, new_model_state = align(model_state, gradient.model_state)
    good = jnp.isfinite(norm) & (gradient.n_valid > 0) & stays_finite(model_state, new_model_state)

    # Optax's line search refuses an extra argument that the loss function does not name.
    def loss_at(weights: Params, obj_fn: object = None, **_: object) -> jax.Array:
        objective, whole = Objective(config.workload, settings), cast_like(weights, params)
        logits, _state = objective.forward(layout.gather(whole), batch, model_state, rng)
        return objective.loss(logits, batch)[0]

    # What a line search or a Hessian needs, under optax's names. Unused, it costs nothing.
    extra = {"value": gradient.loss, "grad": grads, "value_fn": loss_at, "obj_fn": loss_at}

    def update(old: Carry) -> Carry:
        weights = layout.constrain_for_update(exact(old.params, old.state["remainder"]), roles)
        optimizer = config.optimizer(rate, old.state["step"], spread, rng, gradient.loss, norm)
        updates, optimizer_state = optimizer.update(
            clipped(grads, norm, config.grad_clip), old.state["optimizer"], weights, **extra
        )
        weights = layout.constrain(optax.apply_updates(weights, updates))
        new_state = _after_update(config, old.state, optimizer_state, weights, gradient, is_repeat)
        return Carry(new_state, cast_like(weights, params), new_model_state)

    new, applied, bad = guarded(config, good, rate, update, Carry(state, params, model_state))
    counted = _after_any_step(config, new.state, applied, norm, gradient)
    skips, scale = (counted["skipped"], counted["consecutive_skips"]), scalers_of(settings)
    report = gradient.loss, norm, rate, *skips, *scale.scale_to_log(state)
    vector = jnp.stack([as_float(number) for number in report])
    metrics = Metrics(vector, jnp.stack(squares), bad, spread.idle_steps())
    return counted, new.params, new.model_state, metrics


def init_state(config: StepConfig, params: Params, rng: jax.Array | None = None) -> TrainState:
    """Returns the state for the first `train_step`. It shares no buffer with `params`."""
    settings, zero, weights = config.settings, zero_count(), widened(params)
    rate = learning_rate(settings, config.timeline, zero)
    rng = jax.random.PRNGKey(0) if rng is None else rng
    optimizer = config.optimizer(rate, zero, config.new_spread(), rng, as_float(0), as_float(0))
    average = average_of(settings, config.timeline.horizon)
    state = TrainState(
        step=zero,
        skipped=zero,
        consecutive_skips=zero,
        repeats=zero,
        optimizer=optimizer.init(weights),
        average=average and average.init(weights),
        remainder=zero_remainders(params),
        **scalers_of(settings).init(),
    )
    # The explicit dtype drops weak types, which would change after one step and cost a compile.
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x), copy=True), state)


def _after_update(
    config: StepConfig,
    state: TrainState,
    optimizer_state: optax.OptState,
    weights: Params,
    gradient: Gradient,
    is_repeat: ArrayLike | None,
) -> TrainState:
    """Advances what only a good step changes: the counts, average, remainder and fp8 ranges."""
    step, average = state["step"] + 1, average_of(config.settings, config.timeline.horizon)
    result = average and config.algorithm.result(config.settings, optimizer_state, weights)
    return {
        **state,
        "step": step,
        "repeats": state["repeats"] + jnp.asarray(0 if is_repeat is None else is_repeat, jnp.int32),
        "optimizer": optimizer_state,
        "average": average and average.update(state["average"], result, step),
        "remainder": remainders_of(cast_like(weights, config.layout.abstract_params), weights),
        "fp8": scalers_of(config.settings).next_fp8(state, gradient.fp8_amax),
    }


def _after_any_step(
    config: StepConfig, state: TrainState, good: jax.Array, norm: jax.Array, gradient: Gradient
) -> TrainState:
    """Advances what a skipped step changes too: the counts of skips and the loss scale."""
    scalers = scalers_of(config.settings)
    return {
        **state,
        "skipped": state["skipped"] + jnp.where(good, 0, 1),
        "consecutive_skips": jnp.where(good, 0, state["consecutive_skips"] + 1),
        "loss_scale": scalers.next_loss_scale(state, jnp.isfinite(norm), gradient.n_valid),
    }
