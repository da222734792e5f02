"""Whole optimizers for a loop of your own. Each finds the parameters' roles for itself."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from . import recipe
from .adam import scale_by_nadam
from .chains import add_decay_by_role, clipped, leaf_squares
from .dtypes import cast_like, refuse_complex, with_float32_weights
from .finder import find_roles
from .matrices import on_matrices
from .muon import scale_by_muon
from .recipe import AverageState
from .role import Role
from .schedules import warmup_cosine, warmup_inverse
from .shampoo import scale_by_shampoo
from .soap import scale_by_soap
from .trees import Params, PyTree, Scalar, Updates

T = TypeVar("T")
Overrides = Mapping[str, str] | None

# The benchmark's self-tuning baseline, rounded.
_RATE, _DECAY, _BETAS, _WARMUP = 1.75e-3, 0.08, (0.93, 0.995), 0.02


def sprint(
    steps: int,
    *,
    roles: Overrides = None,
    learning_rate_factor: float = 1.0,
    weight_decay_factor: float = 1.0,
    warmup_factor: float | None = None,
    grad_clip: float | None = recipe.GRAD_CLIP,
    epsilon: float = recipe.EPSILON,
    max_preconditioner_dim: int = recipe.TILE_SIZE,
    width_power: float = recipe.WIDTH_POWER,
    **ruled: Any,
) -> optax.GradientTransformationExtraArgs:
    """Sprint, with its clipping, schedule, decay and average. Evaluate `averaged_params`.

    Pass the batch's mean loss to `update` as `value=`. Without it, the rate can't follow the loss.

    Args:
        steps: About how long the run will be. Training can go on for longer.
        roles: Overrides the roles that were found; see `find_roles`.
        learning_rate_factor: This and the other arguments mean what the submission's keys do.
        **ruled: Values in place of those that follow from `steps`: learning_rate, weight_decay,
            beta1, gradient_share, beta2, factor_decay, precondition_frequency, average_span_factor.
            A rate or a decay that is given does not adapt to the run.
    """
    if unknown := ruled.keys() - set(recipe.Ruled._fields):
        raise TypeError(f"sprint has no argument {min(unknown)!r}. `help(optim.sprint)` lists all.")
    _check_steps(steps)
    phases = recipe.phases(steps)
    warmup, rest = _phases(
        steps, phases["warmup_factor"] if warmup_factor is None else warmup_factor
    )
    values = recipe.ruled(steps)._replace(**ruled)
    values = values._replace(learning_rate=values.learning_rate * learning_rate_factor)
    schedule = warmup_inverse(
        values.learning_rate, warmup, int(rest * phases["decay_steps_factor"])
    )

    def build(found: list[Role]) -> optax.GradientTransformation:
        rules = recipe.Recipe(
            values=values,
            roles=found,
            horizon=steps,
            grad_clip=math.inf if grad_clip is None else grad_clip,
            epsilon=epsilon,
            tile_size=max_preconditioner_dim,
            width_power=width_power,
            adaptive_rate="learning_rate" not in ruled,
            adaptive_decay="weight_decay" not in ruled,
        )
        decay = add_decay_by_role(values.weight_decay * weight_decay_factor, found)
        return rules.whole(decay, schedule)

    return _for_any_model(build, roles)


def muon(
    steps: int,
    learning_rate: Scalar | optax.Schedule = _RATE,
    weight_decay: Scalar = _DECAY,
    *,
    roles: Overrides = None,
    warmup_factor: float = _WARMUP,
    grad_clip: float | None = None,
    **options: Any,
) -> optax.GradientTransformation:
    """Muon on the hidden matrices and NAdam on the rest, with weight decay on all matrices.

    Args:
        steps: The length of the run, over which the rate warms up and then follows a cosine to 0.
        learning_rate: The peak of that schedule, or a schedule to use in its place.
        weight_decay: It is multiplied by the rate.
        roles: Overrides the roles that were found; see `find_roles`.
        warmup_factor: The warm-up's share of the steps.
        grad_clip: The largest global norm of the gradient.
        **options: For `scale_by_muon`.
    """
    sides = scale_by_muon(**options), scale_by_nadam(*_BETAS)
    return _two_sided(sides, steps, learning_rate, weight_decay, roles, warmup_factor, grad_clip)


def soap(
    steps: int,
    learning_rate: Scalar | optax.Schedule = _RATE,
    weight_decay: Scalar = _DECAY,
    *,
    roles: Overrides = None,
    warmup_factor: float = _WARMUP,
    grad_clip: float | None = None,
    **options: Any,
) -> optax.GradientTransformation:
    """As `muon`, but with `scale_by_soap`, which takes the options, and with Adam on the rest."""
    options = {"b1": 0.95, "b2": 0.99, "eps": 1e-8, "basis_interval": 40, **options}
    adam = optax.scale_by_adam(options["b1"], options["b2"], options["eps"])
    sides = scale_by_soap(**options), adam
    return _two_sided(sides, steps, learning_rate, weight_decay, roles, warmup_factor, grad_clip)


def shampoo(
    steps: int,
    learning_rate: Scalar | optax.Schedule = _RATE,
    weight_decay: Scalar = _DECAY,
    *,
    roles: Overrides = None,
    warmup_factor: float = _WARMUP,
    grad_clip: float | None = None,
    **options: Any,
) -> optax.GradientTransformation:
    """As `muon`, but with `scale_by_shampoo`, which takes the options."""
    options = {"b1": _BETAS[0], "b2": _BETAS[1], "nesterov": True, **options}
    sides = scale_by_shampoo(**options), scale_by_nadam(options["b1"], options["b2"])
    return _two_sided(sides, steps, learning_rate, weight_decay, roles, warmup_factor, grad_clip)


def averaged_params(state: optax.OptState, params: T) -> T:
    """Returns `params` with `sprint`'s average of the weights in place of the weights.

    `state` may be any tree that holds sprint's state, such as that of a chain around it.
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, AverageState))
    found = [node for node in nodes if isinstance(node, AverageState)]
    if len(found) != 1:
        raise ValueError(
            f"The state holds {len(found)} averages, not one. Pass the state of one "
            "`optim.sprint`; of an `nnx.Optimizer` or a `TrainState`, that is `opt_state`."
        )
    average, weights = jax.tree.leaves(found[0].average), _weights(params)
    _check_count(weights, average, "sprint's state")
    return _with_weights(params, jax.tree.map(jnp.copy, cast_like(average, weights)))


def _check_steps(steps: int) -> None:
    if not (isinstance(steps, numbers.Real) and steps >= 1):
        raise ValueError(
            f"The first argument is the number of steps in the run, not {steps!r}. "
            "Pass a rate as `learning_rate=`."
        )


def _phases(steps: int, warmup_factor: float) -> tuple[int, int]:
    """Returns the steps of the warm-up and those of the decay."""
    _check_steps(steps)
    warmup = int(warmup_factor * steps)
    return warmup, max(int(steps) - warmup, 1)


def _clip(limit: float | None) -> optax.GradientTransformation:
    if limit is None:
        return optax.identity()
    return optax.stateless(lambda g, _: clipped(g, jnp.sqrt(sum(leaf_squares(g))), limit))


def _two_sided(
    sides: tuple[optax.GradientTransformation, optax.GradientTransformation],
    steps: int,
    rate: Scalar | optax.Schedule,
    weight_decay: Scalar,
    roles: Overrides,
    warmup_factor: float,
    grad_clip: float | None,
) -> optax.GradientTransformation:
    phases = _phases(steps, warmup_factor)

    def build(found: list[Role]) -> optax.GradientTransformation:
        return optax.chain(
            _clip(grad_clip),
            on_matrices(*sides, [role.fold for role in found]),
            add_decay_by_role(weight_decay, found),
            optax.scale_by_learning_rate(rate if callable(rate) else warmup_cosine(rate, *phases)),
        )

    return _for_any_model(build, roles)


def _for_any_model(
    build: Callable[[list[Role]], optax.GradientTransformation], overrides: Overrides
) -> optax.GradientTransformationExtraArgs:
    """Runs the optimizer on a flat list of the weights.

    Its state is then the same whether the weights come in boxes or bare. `nnx.Optimizer` passes
    the one form to `init` and the other to `update`.
    """

    def optimizer_for(params: Params) -> optax.GradientTransformationExtraArgs:
        weights = jax.tree.map(lambda leaf: leaf if _is_weight(leaf) else None, params)
        refuse_complex(weights, "this optimizer")
        return with_float32_weights(build(jax.tree.leaves(find_roles(weights, overrides))))

    def update(
        grads: Updates, state: optax.OptState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, optax.OptState]:
        if params is None:
            raise ValueError("This optimizer needs the parameters: update(grads, state, params).")
        flat, weights = _weights(grads), _weights(params)
        _check_count(weights, flat, "the gradient")
        updates, state = optimizer_for(params).update(flat, state, weights, **extra)
        return _with_weights(grads, updates), state

    return optax.GradientTransformationExtraArgs(
        lambda p: optimizer_for(p).init(_weights(p)), update
    )


def _is_weight(leaf: object) -> bool:
    """An Equinox model's leaves include functions, flags and arrays of integers."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _weights(tree: PyTree) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if _is_weight(leaf)]


def _with_weights(tree: T, weights: Sequence[jax.Array]) -> T:
    new = iter(weights)
    return jax.tree.map(lambda leaf: next(new) if _is_weight(leaf) else leaf, tree)


def _check_count(weights: Sequence[jax.Array], others: Sequence[jax.Array], name: str) -> None:
    if len(weights) != len(others):
        raise ValueError(
            f"The parameters have {len(weights)} arrays, and {name} has {len(others)}. "
            "Pass only the parameters that are trained, as `nnx.state(model, nnx.Param)` does."
        )
