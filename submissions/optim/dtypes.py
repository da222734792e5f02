"""Keeps an optimizer's arithmetic in float32 or wider, whatever the parameters' dtypes are."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from .trees import Params, Updates, cast_like, is_half, refuse_complex, widened

T = TypeVar("T")
S = TypeVar("S")


def transformation(
    init: Callable[[Params], S],
    update: Callable[[Updates, S, Params | None], tuple[Updates, S]],
    *,
    on_matrices: bool = False,
) -> optax.GradientTransformation:
    """The two functions see no half-precision array, and the updates get the gradients' dtypes.

    With `on_matrices` they see float32 alone, which is what the decompositions are written for.
    """

    def working(tree: T) -> T:
        if not on_matrices:
            return widened(tree)
        refuse_complex(tree, "a matrix transformation")
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), tree)

    def wide_update(grads: Updates, state: S, params: Params | None = None) -> tuple[Updates, S]:
        updates, state = update(working(grads), state, working(params))
        return cast_like(updates, grads), state

    return optax.GradientTransformation(lambda params: init(working(params)), wide_update)


def zero_compensation(params: Params) -> Params | None:
    """A half-precision weight's remainder is what rounding took off it. Others have `None`."""
    return _for_halves(lambda p, _: jnp.zeros(p.shape, jnp.float32), params, params)


def compensated(params: Params, remainders: Params | None) -> Params:
    """Returns the weights as they would be without rounding."""
    if remainders is None:
        return params
    return jax.tree.map(lambda p, r: p if r is None else widened(p) + r, params, remainders)


def compensation_of(rounded: Params, weights: Params) -> Params | None:
    # Without the barrier, XLA drops a cast to half precision that is followed by one back.
    return _for_halves(lambda p, w: w - widened(jax.lax.optimization_barrier(p)), rounded, weights)


def _for_halves(function: Callable[..., jax.Array], params: Params, other: Params) -> Params | None:
    found = jax.tree.map(lambda p, x: function(p, x) if is_half(p) else None, params, other)
    return found if jax.tree.leaves(found) else None


class Float32WeightsState(NamedTuple):
    remainders: Params | None
    inner: optax.OptState


def with_float32_weights(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Lets a whole optimizer train bfloat16 or float16 parameters as if they were float32.

    The optimizer sees float32 gradients and weights. What rounding takes off a weight is kept,
    so updates too small to change it add up until they do. Other parameters cost nothing.
    """
    inner = optax.with_extra_args_support(optimizer)

    def init(params: Params) -> Float32WeightsState:
        return Float32WeightsState(zero_compensation(params), inner.init(widened(params)))

    def update(
        grads: Updates, state: Float32WeightsState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, Float32WeightsState]:
        if params is None:
            raise ValueError("This optimizer needs the parameters: update(grads, state, params).")
        weights = compensated(params, state.remainders)
        updates, inner_state = inner.update(widened(grads), state.inner, weights, **extra)

        if state.remainders is None:
            return cast_like(updates, params), Float32WeightsState(None, inner_state)

        def step(p: jax.Array, u: jax.Array, remainder: jax.Array | None) -> jax.Array:
            if remainder is None:
                return u.astype(p.dtype)
            return jax.lax.optimization_barrier((u + remainder).astype(p.dtype))

        steps = jax.tree.map(step, params, updates, state.remainders)
        rounded, wanted = optax.apply_updates(params, steps), optax.apply_updates(weights, updates)
        return steps, Float32WeightsState(compensation_of(rounded, wanted), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
