"""A flax NNX module as a pure function of nested dicts."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.lax import stop_gradient

from ... import spec
from .calling import ForwardPass, call, drop


class NnxModel:
    """Runs an NNX model as a pure function. It keeps the structure, and none of the arrays."""

    def __init__(self, model: nnx.Module) -> None:
        self._graph, _, streams, _ = _split(model)
        self._streams = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), streams)

    def arrays_of(self, model: nnx.Module) -> spec.ModelInitState:
        """Returns a model's parameters and state as nested dicts."""
        _, params, _, state = _split(model)
        return nnx.to_pure_dict(params), nnx.to_pure_dict(state) or None

    def __call__(
        self,
        params: spec.ParameterContainer,
        state: spec.ModelAuxiliaryState,
        inputs: spec.Tensor,
        forward_pass: ForwardPass,
    ) -> tuple[spec.Tensor, spec.ModelAuxiliaryState]:
        stream_key, argument_key, call_key = jax.random.split(forward_pass.key, 3)
        model = nnx.merge(self._graph, params, self._fresh_streams(stream_key), state or {})
        (model.train if forward_pass.train else model.eval)()
        for _, layer in list(nnx.iter_graph(model)) if forward_pass.train else ():
            if type(layer) is nnx.BatchNorm:
                object.__setattr__(layer, "__class__", _BatchNormWithDerivative)
            elif type(layer) is nnx.Dropout and forward_pass.dropout_rate is not None:
                object.__setattr__(layer, "__class__", _DropoutAtAnyRate)
                cast(_DropoutAtAnyRate, layer).drop = functools.partial(
                    drop, rate=forward_pass.dropout_rate
                )
        offered = {**forward_pass._replace(key=call_key).offered(), "rngs": nnx.Rngs(argument_key)}
        outputs = call(model, [inputs], offered)
        nnx.pop(model, nnx.Intermediate)
        return outputs, self.arrays_of(model)[1]

    def _fresh_streams(self, key: jax.Array) -> nnx.State:
        """Returns random streams that follow from the step's key, and so need not be saved."""
        shapes, structure = jax.tree.flatten(self._streams)
        leaves = [
            jax.random.split(jax.random.wrap_key_data(jax.random.key_data(own)), like.shape)
            if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key)
            else jnp.zeros(like.shape, like.dtype)
            for like, own in zip(shapes, jax.random.split(key, len(shapes)), strict=True)
        ]
        return jax.tree.unflatten(structure, leaves)


def _split(model: nnx.Module) -> tuple[Any, ...]:
    return nnx.split(model, nnx.Param, nnx.RngState, ...)


class _BatchNormWithDerivative(nnx.BatchNorm):
    """This batch norm lets the new statistics be differentiated by the old ones.

    The plugin reads the momentum from that derivative, which NNX's own layer cuts.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        old = {name: getattr(self, name)[...] for name in ("mean", "var")}
        outputs = super().__call__(*args, **kwargs)
        for name, before in old.items():
            zero = self.momentum * (before - stop_gradient(before))
            nnx.update(self, {name: stop_gradient(getattr(self, name)[...]) + zero})
        return outputs


class _DropoutAtAnyRate(nnx.Dropout):
    drop: Callable[..., jax.Array]

    def __call__(
        self, inputs: jax.Array, *, deterministic: bool | None = None, rngs: Any = None
    ) -> jax.Array:
        source = self.rngs if rngs is None else rngs
        if deterministic or source is None:
            return super().__call__(inputs, deterministic=deterministic, rngs=rngs)
        source = source[self.rng_collection] if isinstance(source, nnx.Rngs) else source
        return self.drop(inputs, source() if callable(source) else source, self.broadcast_dims)
