"""What every kind of model is reduced to, and how its own arguments are filled in."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from ... import spec

_TRUE_IN_TRAINING = ("train", "training", "is_training")
_TRUE_IN_EVALUATION = ("deterministic", "inference", "use_running_average")


class ForwardPass(NamedTuple):
    """This describes one forward pass. With a `dropout_rate` of `None`, the model keeps its own."""

    train: bool
    key: jax.Array
    dropout_rate: float | None = None

    def flags(self) -> dict[str, bool]:
        """Returns the mode under each name that models use for it, such as `train`."""
        return {
            **dict.fromkeys(_TRUE_IN_TRAINING, self.train),
            **dict.fromkeys(_TRUE_IN_EVALUATION, not self.train),
        }

    def offered(self) -> dict[str, object]:
        """Returns the arguments that a model gets if its signature names them."""
        rate = self.dropout_rate if self.train else 0.0
        rates = {} if rate is None else {"dropout_rate": rate}
        return {**self.flags(), **rates, "key": self.key, "rng": self.key}


Init = Callable[[jax.Array, spec.Tensor], spec.ModelInitState]  # Of a key and a batch of inputs.


class Apply(Protocol):
    """A function of this form runs a model, and returns its outputs and its new state."""

    def __call__(
        self,
        params: spec.ParameterContainer,
        state: spec.ModelAuxiliaryState,
        inputs: spec.Tensor,
        forward_pass: ForwardPass,
        /,
    ) -> tuple[spec.Tensor, spec.ModelAuxiliaryState]: ...


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Returns a function's parameters by name."""
    return inspect.signature(function).parameters


def named(function: Callable[..., object], offered: Mapping[str, object]) -> dict[str, Any]:
    """Returns those of `offered` that `function` has a parameter for."""
    return {name: offered[name] for name in parameters_of(function) if name in offered}


def call(
    function: Callable[..., Any], values: Sequence[object], offered: Mapping[str, object]
) -> Any:
    """Calls a function with what it names of `offered`, and with `values` for the rest."""
    rest = list(values)
    arguments = []
    keywords = named(function, offered)
    for name, parameter in parameters_of(function).items():
        if not rest or parameter.kind in (parameter.VAR_POSITIONAL, parameter.KEYWORD_ONLY):
            break
        arguments.append(keywords.pop(name) if name in keywords else rest.pop(0))
    return function(*arguments, *rest, **keywords)


def drop(x: jax.Array, key: jax.Array, shared_axes: Sequence[int], rate: float) -> jax.Array:
    """Applies dropout at a rate that may be traced, which flax's layers can't take."""
    shared = {axis % x.ndim for axis in shared_axes}
    shape = [1 if axis in shared else size for axis, size in enumerate(x.shape)]
    keep = jax.random.bernoulli(key, 1.0 - rate, shape)
    return jnp.where(keep, x / jnp.asarray(1.0 - rate, x.dtype), 0)
