"""Tells what kind of model a user gave, and turns it into `init` and `apply`."""

# Evaluated, the annotations of local functions would be pickled with them, and on some versions
# of JAX that copies the whole class `jax.Array`.
from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from ... import spec
from ...errors import ShimError
from . import for_linen
from .calling import Apply, ForwardPass, Init, call, parameters_of

_KINDS = (
    "Give a linen, NNX or Equinox module, a function that makes one from a key, or the pair "
    "(init, apply)."
)


class Functions(NamedTuple):
    """These pure functions initialise and run a user's model."""

    init: Init  # Each call gives new buffers.
    apply: Apply
    has_weights: bool = False  # Whether `init` only copies the weights that the model came with.


def functions_of(model: Any) -> Functions:
    """Returns the pure functions for a model of any supported kind."""
    if adapter := _adapter_for(model):
        arrays = adapter.arrays_of(model)
        return Functions(
            init=lambda key, example: jax.tree.map(jnp.array, arrays),
            apply=adapter,
            has_weights=True,
        )
    if isinstance(model, nn.Module):
        init, apply = for_linen.functions_of(model)
    elif isinstance(model, tuple) and len(model) == 2 and all(map(callable, model)):
        if isinstance(owner := getattr(model[1], "__self__", None), nn.Module):
            return functions_of(owner)
        init, apply = _of_pair(model[0], model[1])
    elif isinstance(model, type) and issubclass(model, nn.Module):
        raise ShimError(f"{model.__name__} is a class. Give an instance: {model.__name__}(...).")
    elif callable(model):
        init, apply = _of_maker(model)
    else:
        raise ShimError(f"The model is a {type(model).__name__}. {_KINDS}")
    return Functions(init=init, apply=apply)


def _adapter_for(model: object) -> Any:
    """Returns an adapter for an NNX or Equinox model, without importing an unused library."""
    if "flax.nnx" in sys.modules and isinstance(model, sys.modules["flax.nnx"].Module):
        from .for_nnx import NnxModel

        return NnxModel(model)  # type: ignore[arg-type]
    module = model[0] if isinstance(model, tuple) and len(model) == 2 else model
    if "equinox" in sys.modules and isinstance(module, sys.modules["equinox"].Module):
        from .for_equinox import EquinoxModel

        return EquinoxModel(model)  # type: ignore[arg-type]
    return None


def _of_maker(maker: Callable[..., object]) -> tuple[Init, Apply]:
    def make(key: jax.Array) -> object:
        names = parameters_of(maker.__init__ if isinstance(maker, type) else maker)  # type: ignore[misc]
        if "rngs" in names:
            from flax import nnx

            return maker(rngs=nnx.Rngs(key))
        return maker(key=key) if "key" in names else maker(key)

    found = []

    def look(key: jax.Array) -> None:
        model = make(key)
        found.append(model if isinstance(model, nn.Module) else _adapter_for(model))
        if found[0] is None:
            raise ShimError(f"The model's function returns a {type(model).__name__}. {_KINDS}")

    jax.eval_shape(look, jax.random.PRNGKey(0))
    if isinstance(adapter := found[0], nn.Module):
        return for_linen.functions_of(adapter)
    return lambda key, example: adapter.arrays_of(make(key)), adapter


def _of_pair(own_init: Callable[..., Any], own_apply: Callable[..., Any]) -> tuple[Init, Apply]:
    has_state = "state" in parameters_of(own_apply)
    needed = [p for p in parameters_of(own_init).values() if p.default is p.empty]

    def init(key: jax.Array, example: spec.Tensor) -> spec.ModelInitState:
        made = call(own_init, [key, example][: len(needed)], ForwardPass(True, key).flags())
        return made if has_state else (made, None)

    def apply(
        params: spec.ParameterContainer,
        state: spec.ModelAuxiliaryState,
        inputs: spec.Tensor,
        forward_pass: ForwardPass,
    ) -> tuple[spec.Tensor, spec.ModelAuxiliaryState]:
        result = call(own_apply, [params, inputs], {**forward_pass.offered(), "state": state})
        return result if has_state else (result, None)

    return init, apply
