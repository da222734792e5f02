"""Whole optimizers for a loop of your own. Each finds the parameters' roles for itself."""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from . import recipe
from .adam import BASELINE, scale_by_nadam
from .chains import AverageState, DecayMask, add_decay, clip, named_chain, with_growing_average
from .dtypes import cast_like, refuse_complex, with_float32_weights
from .finder import find_roles
from .matrices import on_matrices
from .muon import scale_by_muon
from .role import Role
from .schedules import warmup_cosine, warmup_inverse
from .shampoo import scale_by_graft, scale_by_shampoo
from .soap import scale_by_soap
from .spread import UNSPREAD
from .trees import Params, PyTree, Scalar, Updates, nodes_of

T = TypeVar("T")
Overrides = Mapping[str, str] | None
Sides = tuple[optax.GradientTransformation, optax.GradientTransformation]


def sprint(
    steps: int, *, roles: Overrides = None, **keys: Any
) -> optax.GradientTransformationExtraArgs:
    """Sprint, with its clipping, schedule, decay and average. Evaluate `averaged_params`.

    Pass the batch's mean loss to `update` as `value=`. Without it, the rate can't follow the loss.

    Args:
        steps: About how long the run will be. Training can go on for longer.
        roles: Overrides the roles that were found; see `find_roles`.
        **keys: They mean what the submission's keys do: learning_rate, learning_rate_factor,
            weight_decay, weight_decay_factor, beta1, gradient_share, beta2, factor_decay,
            precondition_frequency, average_span_factor, warmup_factor, decay_steps_factor,
            grad_clip, epsilon, max_preconditioner_dim, width_power, adaptive_rate, adaptive_decay.
    """
    known = {*recipe.Recipe._fields, "learning_rate_factor", "weight_decay_factor"}
    if unknown := keys.keys() - known:
        raise TypeError(f"sprint has no argument {min(unknown)!r}. `help(optim.sprint)` lists all.")
    r = recipe.for_horizon(_checked(steps), **keys)
    schedule = warmup_inverse(
        r.learning_rate, *_phases(steps, r.warmup_factor, r.decay_steps_factor)
    )

    def at_step(found: list[Role], step: jax.Array) -> optax.GradientTransformationExtraArgs:
        decay = add_decay(r.weight_decay, "by_role", found)
        return named_chain(recipe.links(r, found, schedule(step), steps, decay, UNSPREAD))

    def build(found: list[Role]) -> optax.GradientTransformation:
        return with_growing_average(functools.partial(at_step, found), r.average_span_factor)

    return _for_any_model(build, roles)


def _whole(sides_of: Callable[..., Sides]) -> Callable[..., optax.GradientTransformation]:
    """Makes an optimizer of the directions for the hidden matrices and for the rest.

    Args:
        steps: The length of the run, over which the rate warms up and then follows a cosine to 0.
        learning_rate: The peak of that schedule, or a schedule to use in its place.
        weight_decay: It is multiplied by the rate.
        roles: Overrides the roles that were found; see `find_roles`.
        warmup_factor: With `grad_clip` and `weight_decay_mask`, as the submission's keys.
        **options: For the transformation of the matrices.
    """

    def optimizer(
        steps: int,
        learning_rate: Scalar | optax.Schedule = BASELINE.learning_rate,
        weight_decay: Scalar = BASELINE.weight_decay,
        *,
        roles: Overrides = None,
        warmup_factor: float = BASELINE.warmup_factor,
        grad_clip: float | None = None,
        weight_decay_mask: DecayMask = "all",
        **options: Any,
    ) -> optax.GradientTransformation:
        sides, phases = sides_of(**options), _phases(_checked(steps), warmup_factor)
        rate = learning_rate if callable(learning_rate) else warmup_cosine(learning_rate, *phases)

        def build(found: list[Role]) -> optax.GradientTransformation:
            decay = add_decay(weight_decay, weight_decay_mask, found)
            direction = on_matrices(*sides, found)
            return optax.chain(
                clip(grad_clip), direction, decay, optax.scale_by_learning_rate(rate)
            )

        return _for_any_model(build, roles)

    optimizer.__name__ = optimizer.__qualname__ = sides_of.__name__
    optimizer.__doc__ = "\n".join([str(sides_of.__doc__), *str(_whole.__doc__).split("\n")[1:]])
    return optimizer


@_whole
def muon(dtype: jax.typing.DTypeLike = "bfloat16", **options: Any) -> Sides:
    """The submission `muon`: `scale_by_muon` on the hidden matrices, and NAdam on the rest."""
    return scale_by_muon(dtype=dtype, **options), scale_by_nadam(BASELINE.beta1, BASELINE.beta2)


@_whole
def soap(b1: Scalar = 0.95, b2: Scalar = 0.99, eps: Scalar = 1e-8, **options: Any) -> Sides:
    """The submission `soap`: `scale_by_soap` on the hidden matrices, and Adam on the rest."""
    options = {"basis_interval": 40, **options}
    return scale_by_soap(b1, b2, eps, **options), optax.scale_by_adam(b1, b2, eps)


@_whole
def shampoo(b1: Scalar = BASELINE.beta1, b2: Scalar = BASELINE.beta2, **options: Any) -> Sides:
    """The submission `shampoo`: `scale_by_shampoo` on the hidden matrices, and its graft."""
    options = {"grafting_eps": 1e-8, "nesterov": True, "grafting": "adam", **options}
    graft = options["grafting_eps"], options["nesterov"], options["grafting"]
    return scale_by_shampoo(b1, b2, **options), scale_by_graft(b1, b2, *graft)


def averaged_params(state: optax.OptState, params: T) -> T:
    """Returns `params` with `sprint`'s average of the weights in place of the weights.

    `state` may be any tree that holds sprint's state, such as that of a chain around it.
    """
    found = nodes_of(AverageState, state)
    if len(found) != 1:
        raise ValueError(
            f"The state holds {len(found)} averages, not one. Pass the state of one "
            "`optim.sprint`; of an `nnx.Optimizer` or a `TrainState`, that is `opt_state`."
        )
    average, weights = jax.tree.leaves(found[0].average), _weights(params)
    _check_count(weights, average, "sprint's state")
    return _with_weights(params, jax.tree.map(jnp.copy, cast_like(average, weights)))


def _checked(steps: int) -> int:
    if not (isinstance(steps, numbers.Real) and steps >= 1):
        raise ValueError(
            f"The first argument is the number of steps in the run, not {steps!r}. "
            "Pass a rate as `learning_rate=`."
        )
    return steps


def _phases(steps: int, warmup_factor: float, decay_factor: float = 1) -> tuple[int, int]:
    """Returns the steps of the warm-up and those of the decay."""
    warmup = int(warmup_factor * steps)
    return warmup, max(int((int(steps) - warmup) * decay_factor), 1)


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
