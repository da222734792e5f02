"""The training step that every submission shares: gradient, norm, clip, update, and their jit.

Optional features, such as mixed precision or a weight average, wrap it from outside through
`config.features`. By default there are none.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from ..optim.trees import as_float, cast_like, widened, zero_count
from .schedule import learning_rate_at
from .step_config import StepConfig
from .workload import Batch, ModelState, Objective, Params, Updates, align_model_states

T = TypeVar("T")

# It has "optimizer", and these counts of steps: "step" for the applied updates, "repeats" for those
# of them that were on echoed batches, "skipped" and "consecutive_skips". Features add their keys.
TrainState: TypeAlias = dict[str, Any]

_CLIP_EPSILON = 1e-6  # As in the benchmark's reference.


class Carry(NamedTuple):
    """What one step hands to the next."""

    state: TrainState
    params: Params
    model_state: ModelState


class Gradient(NamedTuple):
    """The result of one forward and backward pass. The gradients are float32, and unscaled."""

    loss: jax.Array
    grads: Updates
    n_valid: jax.Array
    model_state: ModelState
    fp8_amax: jax.Array | None = None

    def norm(self) -> jax.Array:
        """Returns the global norm."""
        return jnp.sqrt(sum(squared_norms(self.grads)))


class Metrics(NamedTuple):
    """What a step reports. The scalars leave the device as one vector, to save dispatch time."""

    vector: jax.Array
    squared_grad_norms: jax.Array | None = None  # For each parameter.
    bad_updates: jax.Array | None = None  # Whether each parameter's update was not finite.
    idle_steps: jax.Array | None = None  # How many of the next steps have no periodic work.

    def read(self) -> dict[str, float]:
        """Waits for the step, and returns its scalars by name, with any loss scale."""
        names = "loss", "grad_norm", "learning_rate", "skipped_steps", "consecutive_skips"
        return dict(zip((*names, "loss_scale"), np.asarray(self.vector).tolist(), strict=False))


def squared_norms(tree: Updates) -> list[jax.Array]:
    """Returns each leaf's squared norm, in float32."""
    return [as_float(jnp.sum(jnp.square(leaf))) for leaf in jax.tree.leaves(tree)]


def mean_loss_gradient(
    objective: Objective, params: Params, model_state: ModelState, batch: Batch, rng: jax.Array
) -> Gradient:
    """Returns the mean loss over the batch's valid examples, and its gradient."""

    def mean_loss(params: Params) -> tuple[jax.Array, tuple[jax.Array, ModelState]]:
        logits, new_model_state = objective.forward(params, batch, model_state, rng)
        loss, n_valid = objective.loss(logits, batch)
        return loss, (n_valid, new_model_state)

    (loss, (n_valid, new_model_state)), grads = jax.value_and_grad(mean_loss, has_aux=True)(params)
    return Gradient(loss, widened(grads), n_valid, new_model_state)


def compute_gradients(config: StepConfig, carry: Carry, batch: Batch, rng: jax.Array) -> Gradient:
    """The first half of a step. An algorithm such as SAM takes more than one pass here."""
    gradient_fn = mean_loss_gradient
    for feature in config.features:
        gradient_fn = feature.wrap_gradient(gradient_fn, config, carry.state)

    def gradient_at(params: Params) -> Gradient:
        params = config.layout.unshard(cast_like(params, carry.params))
        gradient = gradient_fn(config.objective, params, carry.model_state, batch, rng)
        return gradient._replace(grads=config.layout.unshard(gradient.grads))

    if config.submission.gradient is None:
        return gradient_at(carry.params)
    return config.submission.gradient(config.settings, gradient_at, widened(carry.params))


def apply_gradients(
    config: StepConfig,
    carry: Carry,
    gradient: Gradient,
    batch: Batch,
    rng: jax.Array,
    budget_used: ArrayLike | None = None,
    is_echo: ArrayLike = False,
) -> tuple[Carry, Metrics]:
    """The second half of a step: the norm, the clip and the update. See `train_step`."""
    layout = config.layout
    learning_rate = learning_rate_at(config, carry.state, budget_used)
    matrix_work = config.new_matrix_work()

    grads = layout.shard_for_update(gradient.grads, config.roles)
    squared_grad_norms = squared_norms(grads)
    grad_norm = jnp.sqrt(sum(squared_grad_norms))
    clip_factor = jnp.minimum(config.grad_clip / (grad_norm + _CLIP_EPSILON), 1)

    # A line search or a Hessian needs the loss as a function. Optax's line search refuses an extra
    # argument that this function does not name. Unused, these arguments cost nothing.
    def loss_at(params: Params, obj_fn: object = None, **_: object) -> jax.Array:
        params = layout.unshard(cast_like(params, carry.params))
        logits, _model_state = config.objective.forward(params, batch, carry.model_state, rng)
        return config.objective.loss(logits, batch)[0]

    extra_args = {"value": gradient.loss, "grad": grads, "value_fn": loss_at, "obj_fn": loss_at}

    def update(state: TrainState, params: Params) -> tuple[TrainState, Params]:
        optimizer = config.optimizer(
            learning_rate=learning_rate,
            step=state["step"],
            rng=rng,
            loss=gradient.loss,
            grad_norm=grad_norm,
            matrix_work=matrix_work,
        )
        params = layout.shard_for_update(params, config.roles)
        clipped = jax.tree.map(lambda g: g * clip_factor.astype(g.dtype), grads)
        updates, opt_state = optimizer.update(clipped, state["optimizer"], params, **extra_args)
        params = layout.shard_for_training(optax.apply_updates(params, updates))
        counts = {"step": state["step"] + 1, "repeats": state["repeats"] + jnp.int32(is_echo)}
        return {**state, **counts, "optimizer": opt_state}, params

    update_fn: Callable[[TrainState, Params], tuple[TrainState, Params]] = update
    for feature in config.features:
        update_fn = feature.wrap_update(update_fn, config)

    old_model_state, new_model_state = align_model_states(carry.model_state, gradient.model_state)
    is_usable = jnp.isfinite(grad_norm) & (gradient.n_valid > 0)
    is_usable &= ~jnp.any(_became_non_finite(old_model_state, new_model_state))
    new, is_applied, bad_updates = _update_or_skip(
        config,
        old=carry._replace(model_state=old_model_state),
        update=lambda old: Carry(*update_fn(old.state, old.params), new_model_state),
        is_usable=is_usable,
        learning_rate=learning_rate,
    )

    skipped = new.state["skipped"] + jnp.where(is_applied, 0, 1)
    consecutive_skips = jnp.where(is_applied, 0, new.state["consecutive_skips"] + 1)
    state = {**new.state, "skipped": skipped, "consecutive_skips": consecutive_skips}
    scalars = gradient.loss, grad_norm, learning_rate, skipped, consecutive_skips
    metrics = Metrics(
        vector=jnp.stack([as_float(scalar) for scalar in scalars]),
        squared_grad_norms=jnp.stack(squared_grad_norms),
        bad_updates=bad_updates,
        idle_steps=matrix_work.idle_steps() if matrix_work else None,
    )
    for feature in config.features:
        state, metrics = feature.after_step(config, state, metrics, gradient, grad_norm)
    return new._replace(state=state), metrics


def train_step(
    config: StepConfig,
    state: TrainState,
    params: Params,
    model_state: ModelState,
    batch: Batch,
    rng: jax.Array,
    budget_used: ArrayLike | None = None,
    is_echo: ArrayLike = False,
) -> tuple[TrainState, Params, ModelState, Metrics]:
    """Takes one step on one batch. It is a pure function, to be called under `jax.jit`.

    A step whose gradient or update is not finite, or whose batch is all masked, is only counted.
    `budget_used` is the fraction of the time that is spent, if the schedule follows the clock.
    `is_echo` says that the batch's examples have been trained on before.
    """
    carry = Carry(state, params, model_state)
    gradient = compute_gradients(config, carry, batch, rng)
    carry, metrics = apply_gradients(config, carry, gradient, batch, rng, budget_used, is_echo)
    return carry.state, carry.params, carry.model_state, metrics


def init_state(config: StepConfig, params: Params, rng: jax.Array | None = None) -> TrainState:
    """Returns the state for the first `train_step`. It shares no buffer with `params`."""
    state = dict.fromkeys(("step", "repeats", "skipped", "consecutive_skips"), zero_count())
    optimizer = config.optimizer(
        learning_rate=learning_rate_at(config, state),
        step=state["step"],
        rng=jax.random.PRNGKey(0) if rng is None else rng,
        loss=as_float(0),
        grad_norm=as_float(0),
        matrix_work=config.new_matrix_work(),
    )
    state["optimizer"] = optimizer.init(widened(params))
    for feature in config.features:
        state |= feature.initial_state(config, params)
    # The explicit dtype drops weak types, which would change after one step and cost a compile.
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x), copy=True), state)


class Jitted(NamedTuple):
    """A CPU runs `train_step` as one program, and an accelerator runs its two halves in turn."""

    init_state: jax.stages.Wrapped
    train_step: jax.stages.Wrapped
    compute_gradients: jax.stages.Wrapped
    apply_gradients: jax.stages.Wrapped


def jitted(config: StepConfig) -> Jitted:
    """Returns the same functions for all trials that differ only in their traced values."""
    return _jitted(jax.tree.structure(config), len(config.traced_values))


@functools.lru_cache(maxsize=16)
def _jitted(structure: jax.tree_util.PyTreeDef, value_count: int) -> Jitted:
    config = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct((value_count,), jnp.float32)])
    layout, init = config.layout, releasable(init_state)

    # Unless the hyperparameter `sharding` says otherwise, all but the batch is replicated.
    replicated, batch_sharded = layout.replicated, layout.batch_sharded
    state = layout.for_state(jax.eval_shape(init, config, layout.abstract_params))
    carry = Carry(state=state, params=layout.for_training(), model_state=replicated)
    gradient = Gradient(*[replicated] * 5)._replace(grads=layout.for_evaluation())  # type: ignore[arg-type]
    rng = budget_used = is_echo = metrics = replicated
    return Jitted(
        init_state=jax.jit(init, out_shardings=state),
        train_step=jax.jit(
            releasable(train_step),
            in_shardings=(replicated, *carry, batch_sharded, rng, budget_used, is_echo),
            out_shardings=(*carry, metrics),
            donate_argnames=("state", "params", "model_state"),
        ),
        compute_gradients=jax.jit(
            releasable(compute_gradients),
            in_shardings=(replicated, carry, batch_sharded, rng),
            out_shardings=gradient,
            # XLA recomputes activations until they fit this percentage of the memory that the
            # arguments leave. Its own 95 leaves under 2 GB on the official language model.
            keep_unused=True,
            compiler_options={"xla_gpu_memory_limit_slop_factor": 92},
        ),
        apply_gradients=jax.jit(
            releasable(apply_gradients),
            in_shardings=(replicated, carry, gradient, batch_sharded, rng, budget_used, is_echo),
            out_shardings=(carry, metrics),
            donate_argnames="carry",
        ),
    )


def releasable(function: Callable[..., T]) -> Callable[..., T]:
    """Returns a copy to jit. JAX keeps its programs and workloads for as long as the copy lives."""
    return functools.wraps(function)(functools.partial(function))


def _update_or_skip(
    config: StepConfig,
    old: Carry,
    update: Callable[[Carry], Carry],
    is_usable: jax.Array,
    learning_rate: jax.Array,
) -> tuple[Carry, jax.Array, jax.Array | None]:
    """Returns the next carry, whether it is the updated one, and which updates were not finite."""
    no_faults = jnp.zeros(len(config.layout.shapes), bool) if config.checks_update else None

    def skip(old: Carry) -> tuple[Carry, jax.Array, jax.Array | None]:
        return old, jnp.array(False), no_faults

    def attempt(old: Carry) -> tuple[Carry, jax.Array, jax.Array | None]:
        new = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), update(old), old)
        if not config.checks_update:
            return new, jnp.array(True), None
        # Some optimizers divide by the learning rate, which a warm-up starts at 0. That can put NaN
        # into their state while the weights stay finite. The schedule must then go on all the same.
        is_zero = learning_rate == 0
        has_new_nan = _nan_scalars(new.state["optimizer"]) > _nan_scalars(old.state["optimizer"])
        bad_updates = _became_non_finite(old.params, new.params) | (is_zero & has_new_nan)
        kept = _select(~bad_updates.any(), new, old)
        kept.state["step"] = jnp.where(is_zero, new.state["step"], kept.state["step"])
        return kept, ~bad_updates.any(), bad_updates

    # On a CPU a branch is free and updates in place, where selecting copies the old state. An
    # accelerator has to send a branch's condition to the host, which would stop it running ahead.
    if config.layout.is_on_cpu:
        return jax.lax.cond(is_usable, attempt, skip, old)
    return _select(is_usable, attempt(old), skip(old))


def _became_non_finite(old: T, new: T) -> jax.Array:
    """Returns a flag for each leaf. A value that was infinite, as in a mask, is no fault."""
    flags = jax.tree.map(lambda a, b: jnp.any(jnp.isfinite(a) & ~jnp.isfinite(b)), old, new)
    return jnp.array(jax.tree.leaves(flags), bool)


def _nan_scalars(opt_state: optax.OptState) -> jax.Array:
    scalars = [x for x in jax.tree.leaves(opt_state) if not x.ndim]
    is_nan = [jnp.isnan(x) for x in scalars if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.sum(jnp.array(is_nan, bool))


def _select(condition: jax.Array, new: T, old: T) -> T:
    return jax.tree.map(lambda a, b: b if a is b else jnp.where(condition, a, b), new, old)
