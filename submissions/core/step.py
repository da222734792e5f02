"""The one training step, which every submission shares."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from .accumulation import accumulated_gradient
from .averaging import average_of
from .context import Context
from .gradients import Gradient, Objective
from .guard import apply_if
from .harness import Tree
from .mixed import scalers_of
from .model_state import align, stays_finite
from .program import Program
from .roles import roles_of
from .timeline import learning_rate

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


def init_state(program: Program, numbers: jax.Array, params: Tree, roles: Tree = None) -> State:
    settings, timeline = program.bind(numbers)
    zero = jnp.zeros((), jnp.int32)
    roles = roles or roles_of(program.workload, params)
    rate = learning_rate(settings, timeline, zero)
    context = Context(rate, zero, timeline.horizon, roles, program.layout.spread, settings)
    state = {
        "step": zero,
        "skipped": zero,
        "consecutive_skips": zero,
        "optimizer": program.algorithm.transformation(settings, context).init(params),
        **scalers_of(settings).init(),
    }
    if average := average_of(settings, timeline.horizon):
        state["average"] = average.init(params)
    return own_buffers(state)


def own_buffers(tree: Tree) -> Tree:
    """Copies, which may be donated along with the originals.

    The explicit dtype drops weak types, which would change after one step and cost a compile.
    """
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x), copy=True), tree)


def train_step(
    program: Program,
    numbers: jax.Array,
    state: State,
    params: Tree,
    model_state: Tree,
    batch: Tree,
    rng: jax.Array,
    budget_used: jax.Array | None,
) -> tuple[State, Tree, Tree, jax.Array]:
    """Takes the mean loss's gradient, clips it and applies the update, unless the step is bad."""
    algorithm, (settings, timeline) = program.algorithm, program.bind(numbers)
    layout, rate = program.layout, learning_rate(settings, timeline, state["step"], budget_used)
    scalers = scalers_of(settings)
    scale = scalers.scale(state)
    objective = Objective(program.workload, settings, scale, scalers.fp8_ranges(state))

    def gradient_at(point: Tree) -> Gradient:
        gradient = accumulated_gradient(objective, layout.gather(point), batch, model_state, rng)
        return gradient._replace(grads=layout.share(gradient.grads))

    gradient = (
        algorithm.gradient(settings, gradient_at, params)
        if algorithm.gradient
        else gradient_at(params)
    )
    old_model_state, new_model_state = align(model_state, gradient.model_state)
    # One non-finite entry makes the norm non-finite too, so this is the only pass needed.
    norm = gradient.norm()
    good = (
        jnp.isfinite(norm) & (gradient.n_valid > 0) & stays_finite(old_model_state, new_model_state)
    )

    def apply(state: State, params: Tree, _: Tree) -> tuple[State, Tree, Tree]:
        assert settings.grad_clip is not None  # "No clipping" arrives as infinity.
        factor = jnp.minimum(settings.grad_clip / (norm + _CLIP_EPSILON), 1)
        grads = jax.tree.map(lambda g: g * factor, gradient.grads)
        roles = roles_of(program.workload, params)
        context = Context(rate, state["step"], timeline.horizon, roles, layout.spread, settings)
        params = layout.share(params)
        updates, optimizer = algorithm.transformation(settings, context).update(
            grads, state["optimizer"], params, value=gradient.loss
        )
        params = layout.share(optax.apply_updates(params, layout.share(updates)))
        new = {"step": state["step"] + 1, "optimizer": optimizer}
        if average := average_of(settings, timeline.horizon):
            result = algorithm.result(settings, optimizer, params)
            new["average"] = average.update(state["average"], result, new["step"])
        return (
            state | new | scalers.after_good_step(state, gradient.fp8_amax),
            params,
            new_model_state,
        )

    state, params, kept_model_state = apply_if(good, apply, state, params, old_model_state)
    state |= scalers.after_any_step(state, jnp.isfinite(norm), gradient.n_valid)
    state["skipped"] += jnp.where(good, 0, 1)
    state["consecutive_skips"] = jnp.where(good, 0, state["consecutive_skips"] + 1)

    skips = state["skipped"], state["consecutive_skips"]
    metrics = Metrics(gradient.loss, norm, rate, *skips, 0 if scale is None else scale)
    return state, params, kept_model_state, jnp.array(metrics, jnp.float32)
