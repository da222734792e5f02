"""Makes a chain a whole optimizer that works in any loop: on any tree and on any mesh.

The optimizers' options mostly default to `None`. `optax.inject_hyperparams` turns every number
among the arguments into an array, even a default, and some options must stay static.
"""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from . import placement
from .finder import find_roles
from .loop_state import (
    PER_PARAMETER_FIELDS,
    Groups,
    OptimizerState,
    StatePacker,
    groups_of,
    initial_state,
    next_state,
)
from .paths import Flat, by_path, is_weight, named_leaves, with_values
from .role import Role, fits, parse_role
from .trees import Params, Scalar, Updates, as_float, refuse_complex

Overrides = Mapping[str, str] | None
Build = Callable[..., optax.GradientTransformation]
P = ParamSpec("P")
Optimizer: TypeAlias = optax.GradientTransformationExtraArgs
LearningRate: TypeAlias = Scalar | optax.Schedule

MAX_STATE_FACTOR = 8  # By default, the state is at most so many times the size of the weights.
_SHAPE_ARGUMENTS = {"max_preconditioner_dim", "max_state_factor", "block_size"}


class _ChainSpec(NamedTuple):
    """The static part of an optimizer: all that a compile depends on, besides the arrays."""

    build: Build
    static_arguments: tuple[tuple[str, Any], ...]
    roles: tuple[tuple[str, Role], ...]

    def chain(self, traced: Flat) -> optax.GradientTransformation:
        """Builds the transformation, given the arguments that are arrays."""
        return self.build(dict(self.roles), **dict(self.static_arguments), **traced)


def _init(spec: _ChainSpec, traced: Flat, weights: Flat) -> Groups:
    state = spec.chain(traced).init(weights)
    return StatePacker(state, dict(spec.roles)).pack(state)


@functools.partial(jax.jit, static_argnums=0)  # A loop without `jit` then compiles only once.
def _update(
    spec: _ChainSpec, traced: Flat, grads: Flat, groups: Groups, weights: Flat
) -> tuple[Flat, Groups]:
    chain = spec.chain(traced)
    packer = StatePacker(jax.eval_shape(chain.init, weights), dict(spec.roles))
    updates, state = chain.update(grads, packer.unpack(groups), weights)
    return jax.tree.map(placement.sharded_like, (updates, packer.pack(state)), (weights, groups))


def for_any_loop(
    build: Build, *, overrides: Overrides, per_device: bool, **arguments: Any
) -> optax.GradientTransformationExtraArgs:
    """Returns an optimizer that finds the roles at `init`, and runs `build(roles, **arguments)`.

    The chain sees a dict from paths to weights, so neither order nor containers matter to it.

    Args:
        build: Makes the chain. It gets the arguments that are arrays as float32 tracers.
        overrides: Overrides the roles that were found; see `find_roles`.
        per_device: Under `shard_map`, says that each device's arrays are whole matrices.
        **arguments: For `build`. Those that are not arrays must be hashable.
    """
    traced = {
        name: as_float(arguments[name])
        for name, value in arguments.items()
        if isinstance(value, jax.Array | np.ndarray)
    }
    static = tuple((name, value) for name, value in arguments.items() if name not in traced)
    last_state: list[OptimizerState] = []  # The structure that the last `init` returned.

    def init(params: Params) -> OptimizerState:
        if is_placeholder(params):
            return _placeholder_state(params, last_state)
        weights = by_path(params)
        trained = jax.tree.map(lambda x: x if is_weight(x) else None, params)
        refuse_complex(trained, "this optimizer")
        if not per_device:
            placement.refuse_sharded(weights)
        found = find_roles(trained, overrides)
        roles = {f"/{leaf.path}": leaf.value for leaf in named_leaves(found)}
        spec = _ChainSpec(build, static, roles=tuple(roles.items()))
        groups = placement.init_sharded(functools.partial(_init, spec), traced, weights)
        state = initial_state(groups, params, roles)
        last_state[:] = [jax.tree.map(lambda _: 0, state)]
        return state

    def update(
        grads: Updates, state: OptimizerState, params: Params | None = None, **_: object
    ) -> tuple[Updates, OptimizerState]:
        if params is None:
            raise ValueError("This optimizer needs the parameters: update(grads, state, params).")
        weights = by_path(params)
        flat_grads = by_path(grads)
        groups = groups_of(state)
        _check_paths(weights, flat_grads, "the gradient")
        if per_device:
            flat_grads, groups, weights = placement.varying_like(
                (flat_grads, groups, weights), (flat_grads, weights)
            )
        else:
            placement.refuse_sharded(weights, flat_grads)
        spec = _ChainSpec(build, static, roles=_stored_roles(state, weights))
        run = placement.with_output_shardings(
            functools.partial(_update, spec), like=(weights, groups), weights=weights
        )
        updates, groups = run(traced, flat_grads, groups, weights)
        return with_values(grads, updates), next_state(state, groups)

    return optax.GradientTransformationExtraArgs(init, update)


def is_placeholder(params: Params) -> bool:
    """Returns whether `optax.tree_map_params` passed this in place of the parameters."""
    return type(params).__name__ == "_ParamsPlaceholder"


def _placeholder_state(placeholder: Params, last_state: list[OptimizerState]) -> OptimizerState:
    """Returns a state with the placeholder in each field that is shaped like the parameters."""
    known = last_state[0] if last_state else OptimizerState(0, 0, 0, None, 0, 0)  # type: ignore[arg-type]
    return known._replace(
        **{n: placeholder for n in PER_PARAMETER_FIELDS if getattr(known, n) is not None}
    )


def _stored_roles(state: OptimizerState, weights: Flat) -> tuple[tuple[str, Role], ...]:
    spelled = dict(key.rsplit("=", 1) for key in state.roles)
    _check_paths(weights, spelled, "the state")
    roles = {path: parse_role(spelled[path], weight.shape) for path, weight in weights.items()}
    for path, role in roles.items():
        if not fits(role):
            raise ValueError(
                f"{path[1:]} has the shape {role.shape}, and was a {role.spelled!r} at `init`. "
                "Call `init` on parameters of the shapes that `update` gets."
            )
    return tuple(sorted(roles.items()))


def _check_paths(weights: Flat, others: Mapping[str, object], name: str) -> None:
    if unmatched := weights.keys() ^ others.keys():
        raise ValueError(
            f"The parameters and {name} differ: only one of them has {min(unmatched)[1:]}. Pass "
            "the same parameters to `init` and `update`, and only those that have a gradient, as "
            "`nnx.state(model, nnx.Param)` or `eqx.partition` gives them."
        )


def check_arguments(make: Callable[P, Optimizer]) -> Callable[P, Optimizer]:
    """Makes an unknown argument, or an array that would set a shape, raise an error with a fix."""
    known = inspect.signature(make).parameters

    @functools.wraps(make)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Optimizer:
        for name, value in kwargs.items():
            if name not in known:
                raise TypeError(
                    f"{make.__name__} has no argument {name!r}. "
                    f"`help(optim.{make.__name__})` lists all."
                )
            if name in _SHAPE_ARGUMENTS and isinstance(value, jax.Array):
                raise TypeError(
                    f"{name} sets the state's shapes, so it can't be an array. Under "
                    f"`optax.inject_hyperparams`, add it to `static_args`."
                )
        return make(*args, **kwargs)

    return checked


def checked_steps(steps: int) -> int:
    """Returns `steps`, or raises `ValueError` if it is no number of steps."""
    is_traced = isinstance(steps, jax.core.Tracer)
    if not (is_traced or (isinstance(steps, numbers.Real | jax.Array) and steps >= 1)):
        raise ValueError(
            f"The first argument is the number of steps in the run, not {steps!r}. "
            "Pass a learning rate as `learning_rate=`."
        )
    return steps


def schedule_steps(steps: Any, warmup_factor: Any, decay_factor: Any = 1) -> tuple[Any, Any]:
    """Returns the steps of the warm-up and those of the learning-rate decay."""
    margin = 1 + 1e-6  # Without it, float32 may round a whole number of steps down by one.
    warmup_steps = (warmup_factor * steps * margin) // 1
    decay_steps = ((steps - warmup_steps) * decay_factor * margin) // 1
    return warmup_steps, jnp.maximum(decay_steps, 1)


def without_none(**options: Any) -> dict[str, Any]:
    """Returns the options that are not `None`."""
    return {name: value for name, value in options.items() if value is not None}
