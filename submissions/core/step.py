"""The one training step, which every submission shares."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from .. import sharding
from .context import Context
from .gradients import Objective, global_norm
from .guard import apply_if
from .harness import Tree
from .mixed import scalers_of
from .model_state import align, stays_finite
from .program import Program
from .settings import Settings
from .timeline import Timeline, learning_rate

# A plain dict of arrays, since that is what the official runner's checkpoints can hold. A feature
# that is off adds no key, so checkpoints from before it existed still fit.
State = dict[str, Any]

_CLIP_EPSILON = 1e-6  # The reference's.


class Metrics(NamedTuple):
    """What a step reports. It leaves the device as one vector."""

    loss: Any
    grad_norm: Any
    learning_rate: Any
    skipped_steps: Any
    consecutive_skips: Any
    loss_scale: Any  # Zero if the loss is not scaled.


def _context(settings: Settings, timeline: Timeline, params: Tree, step: jax.Array) -> Context:
    return Context(
        learning_rate(settings, timeline, step), step, timeline.horizon, settings, params
    )


def init_state(program: Program, numbers: jax.Array, params: Tree) -> State:
    settings, timeline = program.bind(numbers)
    zero = jnp.zeros((), jnp.int32)
    optimizer = program.algorithm.build(settings, _context(settings, timeline, params, zero))
    state = {
        "step": zero,
        "skipped": zero,
        "consecutive_skips": zero,
        "optimizer": optimizer.init(params),
        **scalers_of(settings).init(),
    }
    # Copies, so that no leaf shares a buffer with the parameters: both get donated. The explicit
    # dtype drops weak types, which would change after one step and cost a second compile.
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x), copy=True), state)


def train_step(
    program: Program,
    numbers: jax.Array,
    state: State,
    params: Tree,
    model_state: Tree,
    batch: Tree,
    rng: jax.Array,
) -> tuple[State, Tree, Tree, jax.Array]:
    """Takes the mean loss's gradient, clips it and applies the update, unless the step is bad."""
    settings, timeline = program.bind(numbers)
    context = _context(settings, timeline, params, state["step"])

    scalers = scalers_of(settings)
    scale = scalers.scale(state)
    objective = Objective(program.workload, settings, scale, scalers.fp8_ranges(state))
    gradient = objective.gradient(params, batch, model_state, rng)
    model_state, new_model_state = align(model_state, gradient.model_state)
    # One non-finite entry makes the norm non-finite too, so this is the only pass needed.
    norm = global_norm(gradient.grads)
    good = jnp.isfinite(norm) & (gradient.n_valid > 0) & stays_finite(model_state, new_model_state)

    def apply(state: State, params: Tree, model_state: Tree) -> tuple[State, Tree, Tree]:
        assert settings.grad_clip is not None  # "No clipping" arrives as infinity.
        factor = jnp.minimum(settings.grad_clip / (norm + _CLIP_EPSILON), 1)
        grads = jax.tree.map(lambda g: g * factor, gradient.grads)
        optimizer = program.algorithm.build(settings, context)
        updates, optimizer_state = optimizer.update(grads, state["optimizer"], params)
        new_state = {**state, "step": state["step"] + 1, "optimizer": optimizer_state}
        new_state |= scalers.after_good_step(state, gradient.fp8_amax)
        return new_state, optax.apply_updates(params, updates), new_model_state

    state, params, model_state = apply_if(good, apply, state, params, model_state)
    state |= scalers.after_any_step(state, jnp.isfinite(norm), gradient.n_valid)
    state["skipped"] += jnp.where(good, 0, 1)
    state["consecutive_skips"] = jnp.where(good, 0, state["consecutive_skips"] + 1)

    metrics = Metrics(
        gradient.loss,
        norm,
        context.learning_rate,
        state["skipped"],
        state["consecutive_skips"],
        0 if scale is None else scale,
    )
    return state, params, model_state, jnp.array(metrics, jnp.float32)


class Compiled(NamedTuple):
    """The functions above, jitted for one program."""

    init_state: Any
    train_step: Any


@functools.lru_cache(maxsize=16)
def compile_program(program: Program) -> Compiled:
    whole, split = sharding.replicated(), sharding.batch_sharded()

    def bound(function: Any) -> Any:
        partial: Any = functools.partial(function, program)
        partial.__name__ = function.__name__  # Names the computation in profiles and logs.
        return partial

    return Compiled(
        init_state=jax.jit(bound(init_state), out_shardings=whole),
        train_step=jax.jit(
            bound(train_step),
            in_shardings=(whole, whole, whole, whole, split, whole),
            out_shardings=whole,
            donate_argnums=(1, 2, 3),
        ),
    )
