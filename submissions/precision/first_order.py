"""Refuses a second derivative through fp8, where it would overflow or vanish for lack of a scale.

The refusal waits until that derivative is computed, so one that `stop_gradient` drops is harmless.
"""

from typing import NoReturn

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def _refuse(*_: object) -> NoReturn:
    raise TypeError(
        "autocast can't differentiate a gradient in fp8, as a Hessian-vector product does. Take "
        'second derivatives of autocast(fn, "bfloat16"), or of the function itself.'
    )


_refusal = core.Primitive("second_derivative_in_fp8")
_refusal.def_abstract_eval(lambda tangent: tangent)
_refusal.def_impl(_refuse)
mlir.register_lowering(_refusal, _refuse)
ad.deflinear2(_refusal, _refuse)
batching.primitive_batchers[_refusal] = lambda xs, axes: (_refusal.bind(*xs), axes[0])


@jax.custom_jvp
def without_derivative(x: jax.Array) -> jax.Array:
    """Returns `x`. Using its derivative is an error."""
    return x


without_derivative.defjvps(lambda tangent, result, x: _refusal.bind(tangent))
