"""Makes a submission from a function that returns an optax optimizer."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..optim.chains import with_named_extra_args
from ..optim.moments import nodes_of
from .hyperparameters import HyperparameterError, fields_of, is_number, setting
from .settings import Settings
from .step_config import Context
from .submission import Submission

Factory = Callable[..., optax.GradientTransformation]

# An argument of one of these names means what the shared hyperparameter means, and replaces it.
_SHARED = ("learning_rate", "weight_decay", "grad_clip")
# Optax's names for the decay of a moving average, which `algoperf-shim tune` searches.
_EMA_DECAYS = ("b1", "b2", "b3", "beta", "beta1", "beta2", "momentum", "decay")


def from_optax(factory: Factory) -> Submission[Any]:
    """Returns the submission that trains with `factory(**hyperparameters)`.

    The function's keyword arguments become hyperparameters, with the defaults that it gives them.
    Its `learning_rate` follows the shared schedule. If it has no such argument, `learning_rate`
    multiplies its updates, and is a constant 1 by default. If it has no `weight_decay`, that
    hyperparameter adds decoupled weight decay, and is 0 by default. An argument that has the name
    of any other shared hyperparameter, such as `warmup_steps`, is set as `optimizer_warmup_steps`.

    Args:
        factory: Such as `optax.lion`, or a function of your own that chains transformations.
    """
    arguments = {
        _hyperparameter_name(parameter.name): parameter
        for parameter in inspect.signature(factory).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    defaults = {p.name: None if p.default is p.empty else p.default for p in arguments.values()}
    if "learning_rate" in defaults and not is_number(defaults["learning_rate"]):
        defaults["learning_rate"] = Settings.learning_rate
    name = getattr(factory, "__name__", "optimizer")

    def build(settings: Any, context: Context) -> optax.GradientTransformation:
        values = {p.name: getattr(settings, key) for key, p in arguments.items()}
        if "learning_rate" in values:
            values["learning_rate"] = context.learning_rate
        optimizer = factory(**values)
        if not isinstance(optimizer, optax.GradientTransformation):
            raise HyperparameterError(
                f"{name} returns a {type(optimizer).__name__}. Let it return an optax optimizer."
            )
        chain = [with_named_extra_args(optimizer)]
        if "learning_rate" not in arguments:
            chain.append(optax.scale(context.learning_rate))
        if "weight_decay" not in arguments:
            chain.append(_decay(context))
        return optax.chain(*chain)

    def check(settings: Settings) -> None:
        Settings.check(settings)
        for key, parameter in arguments.items():
            if parameter.default is parameter.empty and getattr(settings, key) is None:
                raise HyperparameterError(f"{name} has no default for {key}. Give it a value.")

    traceable = _traceable(factory, defaults)
    fields = [_field(key, p, defaults[p.name], p.name in traceable) for key, p in arguments.items()]
    if "learning_rate" not in arguments:
        fields += [
            ("learning_rate", float, 1.0),
            ("schedule", fields_of(Settings)["schedule"].kind, "constant"),
            ("warmup_factor", float, 0.0),
        ]
    settings = dataclasses.make_dataclass(
        "OptaxSettings",
        fields,
        bases=(Settings,),
        namespace={"check": check},
        frozen=True,
        kw_only=True,
    )
    return Submission(
        settings,
        build,
        eval_params=_schedule_free_eval_params if _is_schedule_free(factory, defaults) else None,
        traced=True,
        clips="grad_clip" in arguments,
    )


def _hyperparameter_name(argument: str) -> str:
    is_taken = argument in fields_of(Settings) and argument not in _SHARED
    return f"optimizer_{argument}" if is_taken else argument


def _field(key: str, parameter: inspect.Parameter, default: Any, traced: bool) -> tuple[Any, ...]:
    """Returns a hyperparameter's name, type and declaration."""
    doc = f"The optimizer's argument {parameter.name}."
    if key == "learning_rate":
        return key, float, float(default)
    if key == "grad_clip":
        return key, float | None, setting(default, doc, above=0, traced=traced)
    if key == "weight_decay" and is_number(default):
        return key, float, setting(float(default), doc, at_least=0, traced=traced)
    if key == "weight_decay" and default is None:
        return key, float | None, setting(None, doc, at_least=0, traced=False)
    if isinstance(default, float) and key in _EMA_DECAYS and 0 < default < 1:
        return key, float, setting(default, doc, at_least=0, below=1, traced=traced, search=True)
    if isinstance(default, float):
        return key, float, setting(default, doc, traced=traced)
    if isinstance(default, bool):
        return key, bool, setting(default, doc)
    return key, object, setting(_hashable(default), doc, parse=_hashable)


def _hashable(value: Any) -> object:
    """Turns JSON's lists into the tuples that optax has, as for Prodigy's `betas`."""
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _decay(context: Context) -> optax.GradientTransformation:
    """Returns the transformation that subtracts learning rate × weight decay × weights."""

    def update(updates: optax.Updates, params: optax.Params) -> optax.Updates:
        decay = context.add_weight_decay()
        decayed, _ = decay.update(jax.tree.map(jnp.zeros_like, updates), decay.init(params), params)
        return jax.tree.map(lambda u, p: u - context.learning_rate * p, updates, decayed)

    return optax.stateless(update)


def _first_state(factory: Factory, values: Mapping[str, Any], traced: list[str]) -> optax.OptState:
    """Traces the start of the optimizer on a small matrix, with tracers for the named arguments."""

    def start(tracers: dict[str, jax.Array]) -> optax.OptState:
        optimizer = with_named_extra_args(factory(**{**values, **tracers}))
        weights = jnp.ones((2, 2))
        loss = {"value": jnp.float32(1), "grad": weights, "value_fn": jnp.sum, "obj_fn": jnp.sum}
        return optimizer.update(weights, optimizer.init(weights), weights, **loss)[1]

    return jax.eval_shape(start, {name: jnp.float32(values[name]) for name in traced})


def _traceable(factory: Factory, defaults: Mapping[str, Any]) -> list[str]:
    """Returns the float arguments that take a tracer, so that a new value needs no new compile."""
    floats = [name for name, default in defaults.items() if isinstance(default, float)]
    found: list[str] = []
    for names in (floats, *([name] for name in floats)):
        # The function may branch on a number, or may need the parameters of its own model.
        with contextlib.suppress(Exception):
            _first_state(factory, defaults, names)
            found += names
        if found == floats:
            break
    return found


def _is_schedule_free(factory: Factory, defaults: Mapping[str, Any]) -> bool:
    with contextlib.suppress(Exception):
        state = _first_state(factory, defaults, [])
        return any(True for _ in nodes_of(optax.contrib.ScheduleFreeState, state))
    return False


def _schedule_free_eval_params(
    settings: Settings, state: optax.OptState, params: optax.Params
) -> optax.Params:
    """Returns a schedule-free optimizer's average, which is evaluated in place of its weights."""
    (own,) = nodes_of(optax.contrib.ScheduleFreeState, state)
    return optax.contrib.schedule_free_eval_params(own, params)
