"""Whole optimizers for a loop of your own. Each finds the parameters' roles for itself."""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeAlias

import jax
import jax.numpy as jnp
import optax

from .adam import BASELINE, scale_by_nadam
from .any_loop import Overrides, for_any_loop
from .blocks import block_sides
from .chains import DecayMask, add_decayed_weights
from .dtypes import with_float32_weights
from .fine_tuning import log_fine_tuning, with_fine_tuning
from .loop_state import OptimizerState, shared_leaves
from .matrices import on_matrices
from .muon import scale_by_muon
from .padding import EvenTiles
from .role import Role
from .schedules import warmup_cosine, warmup_inverse
from .shampoo import scale_by_graft, scale_by_shampoo
from .soap import scale_by_soap
from .sprint import GRAD_CLIP, Hyperparameters, hyperparameters_for, transformations
from .transforms import clip, named_chain, sparing_frozen
from .trees import Params, Scalar
from .wrappers import on_schedule, with_growing_average

P = ParamSpec("P")
Optimizer: TypeAlias = optax.GradientTransformationExtraArgs
Sides = tuple[optax.GradientTransformation, optax.GradientTransformation]
Rate: TypeAlias = Scalar | optax.Schedule

_STATE_FACTOR = 8
_SET_SHAPES = {"max_preconditioner_dim", "max_state_factor", "block_size"}


def _with_keys(names: Iterable[str]) -> Callable[[Callable[P, Optimizer]], Callable[P, Optimizer]]:
    """Spells a function's `**keys` out, for `help` and for `optax.inject_hyperparams`."""

    def decorate(make: Callable[P, Optimizer]) -> Callable[P, Optimizer]:
        own = {name: p for name, p in inspect.signature(make).parameters.items() if name != "keys"}
        more = {name: inspect.Parameter(name, own["roles"].kind, default=None) for name in names}
        known = own | {name: parameter for name, parameter in more.items() if name not in own}

        @functools.wraps(make)
        def checked(*args: Any, **keys: Any) -> Optimizer:
            for name, value in keys.items():
                if name not in known:
                    raise TypeError(
                        f"{make.__name__} has no argument {name!r}. "
                        f"`help(optim.{make.__name__})` lists all."
                    )
                if name in _SET_SHAPES and isinstance(value, jax.Array):
                    raise TypeError(
                        f"{name} sets the state's shapes, so it can't be an array. Under "
                        f"`optax.inject_hyperparams`, add it to `static_args`."
                    )
            return make(*args, **{k: v for k, v in keys.items() if k in own or v is not None})

        vars(checked)["__signature__"] = inspect.Signature(list(known.values()))
        return checked

    return decorate


@_with_keys([*Hyperparameters._fields, "weight_decay_factor", "fine_tuning"])
def sprint(
    steps: int,
    learning_rate: Rate | None = None,
    *,
    roles: Overrides = None,
    per_device: bool = False,
    learning_rate_factor: Scalar = 1,
    grad_clip: float | None = GRAD_CLIP,
    warmup_factor: float = BASELINE.warmup_factor,
    decay_steps_factor: float = 1.0,
    **keys: Any,
) -> Optimizer:
    """Sprint, with its clipping, schedule, weight decay and average. Evaluate `averaged_params`.

    The other arguments are the submission's hyperparameters, and `None` leaves one to its rule.
    `max_state_factor` is 8.

    Args:
        steps: About how long the run will be. Training can go on for longer.
        learning_rate: The peak of sprint's schedule, or a schedule to use in its place.
        roles: Overrides the roles that were found; see `find_roles`.
        per_device: Under `shard_map`, says that each device's arrays are whole matrices.
    """
    keys = {"max_state_factor": _STATE_FACTOR, "grad_clip": grad_clip, **keys}
    keys |= {"steps": _checked(steps), "rate": learning_rate, "factor": learning_rate_factor}
    keys |= {"warmup_factor": warmup_factor, "decay_steps_factor": decay_steps_factor}
    optimizer = for_any_loop(_sprint_chain, keys, roles, per_device)

    def init(params: Params) -> OptimizerState:
        state = optimizer.init(params)
        for factor in shared_leaves(state, "fine_tuning.factor"):
            jax.debug.callback(log_fine_tuning, factor < 1)  # It also works under `jit`.
        return state

    return optax.GradientTransformationExtraArgs(init, optimizer.update)


def _sprint_chain(
    roles: dict[str, Role],
    steps: Scalar,
    rate: Rate | None,
    factor: Scalar,
    grad_clip: Scalar | None,
    warmup_factor: Scalar,
    decay_steps_factor: Scalar,
    fine_tuning: bool | None = None,
    **given: Any,
) -> optax.GradientTransformation:
    peak = None if callable(rate) else rate
    hparams = hyperparameters_for(steps, learning_rate_factor=factor, learning_rate=peak, **given)

    def at_rate(now: jax.Array) -> optax.GradientTransformation:
        chain = transformations(
            hparams,
            roles=roles,
            learning_rate=now,
            add_weight_decay=add_decayed_weights(hparams.weight_decay, "hidden", roles),
            spread=EvenTiles(),
        )
        return named_chain(with_fine_tuning({"clip": clip(grad_clip), **chain}, roles, fine_tuning))

    warmup, decay = _phases(steps, warmup_factor, decay_steps_factor)
    scheduled = on_schedule(
        at_rate,
        learning_rate=(lambda step: factor * rate(step))
        if callable(rate)
        else hparams.learning_rate,
        share_at=warmup_inverse(1, warmup, decay),
        warmup=warmup,
        can_change=isinstance(rate, jax.Array),
    )
    return with_growing_average(with_float32_weights(scheduled), hparams.average_span_factor)


def _usual_chain(
    roles: dict[str, Role],
    sides_of: Callable[..., Sides],
    steps: Scalar,
    rate: Rate,
    weight_decay: Scalar,
    warmup_factor: Scalar,
    grad_clip: Scalar | None,
    mask: DecayMask,
    **options: Any,
) -> optax.GradientTransformation:
    if "block_size" in options and options["block_size"] is None:
        options["block_size"] = block_sides(list(roles.values()), _STATE_FACTOR)
    links = {
        "clip": clip(grad_clip),
        "direction": on_matrices(*sides_of(**options), roles),
        "decay": sparing_frozen(add_decayed_weights(weight_decay, mask, roles), roles),
    }

    def at_rate(now: jax.Array) -> optax.GradientTransformation:
        descend = optax.stateless_with_tree_map(lambda u, _: u * -now.astype(u.dtype))
        return named_chain(links | {"rate": descend})

    phases = _phases(steps, warmup_factor)
    own = warmup_cosine(1, *phases), phases[0], isinstance(rate, jax.Array)
    return with_float32_weights(on_schedule(at_rate, rate, *own))


def _whole(
    matrices: Callable[..., optax.GradientTransformation],
) -> Callable[[Callable[..., Sides]], Callable[..., Optimizer]]:
    """Makes an optimizer of the directions for the hidden matrices and for the rest.

    Args:
        steps: The length of the run, over which the rate warms up and then follows a cosine to 0.
        learning_rate: The peak of that schedule, or a schedule to use in its place.
        weight_decay: It is multiplied by the rate.
        roles: Overrides the roles that were found; see `find_roles`.
        per_device: Under `shard_map`, says that each device's arrays are whole matrices.
        warmup_factor: With `grad_clip` and `weight_decay_mask`, as the submission's keys. The
            other arguments are those of the transformation of the matrices.
    """
    options = [name for name in inspect.signature(matrices).parameters if name != "spread"]

    def decorate(sides_of: Callable[..., Sides]) -> Callable[..., Optimizer]:
        own = [name for name in inspect.signature(sides_of).parameters if name != "options"]

        def optimizer(
            steps: int,
            learning_rate: Rate = BASELINE.learning_rate,
            weight_decay: Scalar = BASELINE.weight_decay,
            *,
            roles: Overrides = None,
            per_device: bool = False,
            warmup_factor: float = BASELINE.warmup_factor,
            grad_clip: float | None = None,
            weight_decay_mask: DecayMask = "all",
            **keys: Any,
        ) -> Optimizer:
            sides_of(**keys)  # A wrong option fails now.
            keys = {"block_size": None, **keys} if "block_size" in options else keys
            keys |= {"sides_of": sides_of, "steps": _checked(steps), "rate": learning_rate}
            keys |= {"weight_decay": weight_decay, "mask": weight_decay_mask}
            keys |= {"warmup_factor": warmup_factor, "grad_clip": grad_clip}
            return for_any_loop(_usual_chain, keys, roles, per_device)

        optimizer.__name__ = optimizer.__qualname__ = sides_of.__name__
        optimizer.__doc__ = "\n".join([str(sides_of.__doc__), *str(_whole.__doc__).split("\n")[1:]])
        return _with_keys([*options, *own])(optimizer)

    return decorate


@_whole(scale_by_muon)
def muon(
    dtype: jax.typing.DTypeLike = "bfloat16", newton_schulz_steps: int = 5, **options: Any
) -> Sides:
    """The submission `muon`: `scale_by_muon` on the hidden matrices, and NAdam on the rest."""
    hidden = scale_by_muon(steps=newton_schulz_steps, dtype=dtype, **options)
    return hidden, scale_by_nadam(BASELINE.beta1, BASELINE.beta2)


@_whole(scale_by_soap)
def soap(b1: Scalar = 0.95, b2: Scalar = 0.99, eps: Scalar = 1e-8, **options: Any) -> Sides:
    """The submission `soap`: `scale_by_soap` on the hidden matrices, and Adam on the rest."""
    options = {"basis_interval": 40, **options}
    return scale_by_soap(b1, b2, eps, **options), optax.scale_by_adam(b1, b2, eps)


@_whole(scale_by_shampoo)
def shampoo(b1: Scalar = BASELINE.beta1, b2: Scalar = BASELINE.beta2, **options: Any) -> Sides:
    """The submission `shampoo`: `scale_by_shampoo` on the hidden matrices, and its graft."""
    options = {"grafting_eps": 1e-8, "nesterov": True, "grafting": "adam", **options}
    graft = options["grafting_eps"], options["nesterov"], options["grafting"]
    return scale_by_shampoo(b1, b2, **options), scale_by_graft(b1, b2, *graft)


def _checked(steps: int) -> int:
    is_traced = isinstance(steps, jax.core.Tracer)
    if not (is_traced or (isinstance(steps, numbers.Real | jax.Array) and steps >= 1)):
        raise ValueError(
            f"The first argument is the number of steps in the run, not {steps!r}. "
            "Pass a rate as `learning_rate=`."
        )
    return steps


def _phases(steps: Any, warmup_factor: Any, decay_factor: Any = 1) -> tuple[Any, Any]:
    """Returns the steps of the warm-up and those of the decay."""
    # The margin keeps float32's rounding from costing a step.
    warmup = (warmup_factor * steps * (1 + 1e-6)) // 1
    return warmup, jnp.maximum(((steps - warmup) * decay_factor * (1 + 1e-6)) // 1, 1)
