"""Keeps an optimizer's arithmetic in float32 or wider, whatever the parameters' dtypes are."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax

from .trees import Params, Updates, cast_like, is_half, refuse_complex, widened

T = TypeVar("T")
S = TypeVar("S")


def in_float32(
    init: Callable[[Params], S],
    update: Callable[[Updates, S, Params | None], tuple[Updates, S]],
    *,
    on_matrices: bool = False,
) -> optax.GradientTransformation:
    """Returns a transformation whose `init` and `update` see no half-precision array.

    Its updates are cast back to the gradients' dtypes. With `on_matrices`, the two functions see
    no float64 or complex array either, since the decompositions are written for float32.
    """

    def cast(tree: T) -> T:
        if not on_matrices:
            return widened(tree)
        refuse_complex(tree, "a matrix transformation")
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), tree)

    def float32_update(grads: Updates, state: S, params: Params | None = None) -> tuple[Updates, S]:
        updates, state = update(cast(grads), state, cast(params))
        return cast_like(updates, grads), state

    return optax.GradientTransformation(lambda params: init(cast(params)), float32_update)


def zero_compensation(params: Params) -> Params | None:
    """Returns the first Kahan compensation: zeros for half-precision weights, `None` for others.

    The compensation is the float32 error that rounding a weight to half precision has made.
    """
    return _map_half_precision(lambda p, _: jnp.zeros(p.shape, jnp.float32), params, params)


def compensated(params: Params, compensation: Params | None) -> Params:
    """Returns the weights as they would be without rounding."""
    if compensation is None:
        return params
    return jax.tree.map(lambda p, r: p if r is None else widened(p) + r, params, compensation)


def compensation_of(rounded: Params, weights: Params) -> Params | None:
    """Returns the Kahan compensation `weights − rounded` of the half-precision leaves."""
    # Without the barrier, XLA drops a cast to half precision that is followed by one back.
    return _map_half_precision(
        lambda p, w: w - widened(jax.lax.optimization_barrier(p)), rounded, weights
    )


def _map_half_precision(
    function: Callable[..., jax.Array], params: Params, other: Params
) -> Params | None:
    found = jax.tree.map(lambda p, x: function(p, x) if is_half(p) else None, params, other)
    return found if jax.tree.leaves(found) else None
