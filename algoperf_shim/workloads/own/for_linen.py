"""A flax linen module as a pair of pure functions."""

# Evaluated, the annotations of local functions would be pickled with them, and on some versions
# of JAX that copies the whole class `jax.Array`.
from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext

from ... import spec
from .calling import Apply, ForwardPass, Init, drop, named


def functions_of(module: nn.Module) -> tuple[Init, Apply]:
    """Returns the `init` and `apply` functions of a linen module."""

    def prepared(forward_pass: ForwardPass) -> tuple[nn.Module, dict[str, Any]]:
        """Returns the module with the mode in its fields, and the arguments for its call."""
        arguments = named(module.__call__, forward_pass.offered())
        fields = {field.name for field in dataclasses.fields(module)} - arguments.keys()
        flags: dict[str, Any] = {
            name: x for name, x in forward_pass.flags().items() if name in fields
        }
        keys = dict(zip(("params", "dropout"), jax.random.split(forward_pass.key), strict=True))
        return module.clone(**flags), {**arguments, "rngs": keys}

    def init(key: jax.Array, example: spec.Tensor) -> spec.ModelInitState:
        model, arguments = prepared(ForwardPass(True, key))
        variables = dict(nn.meta.unbox(model.init(arguments.pop("rngs"), example, **arguments)))
        params = variables.pop("params", {})
        return params, {name: x for name, x in variables.items() if not _is_sown(x)} or None

    def apply(
        params: spec.ParameterContainer,
        state: spec.ModelAuxiliaryState,
        inputs: spec.Tensor,
        forward_pass: ForwardPass,
    ) -> tuple[spec.Tensor, spec.ModelAuxiliaryState]:
        model, arguments = prepared(forward_pass)
        state = state or {}
        with nn.intercept_methods(functools.partial(_intercept, forward_pass)):
            outputs, new_state = model.apply(
                {"params": params, **state}, inputs, mutable=list(state), **arguments
            )
        return outputs, new_state or None

    return init, apply


def _is_sown(collection: object) -> bool:
    """Returns whether `sow` made a collection. It grows at each call, so it is not carried."""
    leaves = jax.tree.leaves(collection, is_leaf=lambda node: isinstance(node, tuple))
    return all(isinstance(leaf, tuple) for leaf in leaves)


def _intercept(
    forward_pass: ForwardPass,
    method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    context: InterceptorContext,
) -> Any:
    """Sets the rate of dropout, and evaluates properly even if the model has no flag for that."""
    layer = context.module
    if context.method_name != "__call__" or type(layer) not in (nn.Dropout, nn.BatchNorm):
        return method(*args, **kwargs)
    given = inspect.signature(type(layer).__call__).bind(layer, *args, **kwargs).arguments
    del given["self"]
    if isinstance(layer, nn.BatchNorm) and not forward_pass.train:
        object.__setattr__(layer, "use_running_average", None)  # It is this call's own copy.
        given["use_running_average"] = True
    elif isinstance(layer, nn.Dropout):
        if not forward_pass.train or layer.deterministic or given.get("deterministic"):
            return given["inputs"]
        if forward_pass.dropout_rate is not None:
            key = layer.make_rng(layer.rng_collection) if given.get("rng") is None else given["rng"]
            return drop(given["inputs"], key, layer.broadcast_dims, forward_pass.dropout_rate)
    return method(**given)
