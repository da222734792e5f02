"""Matmuls and convolutions with low-precision operands, in both passes."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.typing import DTypeLike

from . import fp8
from .first_order import without_derivative
from .policy import Policy

# The rounded values, and for fp8 what one unit of them is worth.
_Operand = tuple[jax.Array, jax.Array | None]
# For the backward pass: both operands, their delayed ranges, and the amaxes that were seen.
_Residuals = tuple[_Operand, _Operand, jax.Array | None, tuple[jax.Array, ...]]


def _free_axes(rank: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in taken)]


def matmul_sizes(equation: core.JaxprEqn) -> tuple[int, int, int, int]:
    """Returns (batch, m, k, n): a dot_general is `batch` products of (m, k) and (k, n)."""
    lhs, rhs = (getattr(v.aval, "shape", ()) for v in equation.invars)
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = equation.params["dimension_numbers"]
    return (
        math.prod(lhs[axis] for axis in lhs_batch),
        math.prod(lhs[axis] for axis in _free_axes(len(lhs), lhs_sum, lhs_batch)),
        math.prod(lhs[axis] for axis in lhs_sum),
        math.prod(rhs[axis] for axis in _free_axes(len(rhs), rhs_sum, rhs_batch)),
    )


def _round(x: jax.Array, dtype: DTypeLike, ranges: jax.Array | None, slot: int) -> _Operand:
    if jnp.finfo(dtype).bits == 16:
        return x.astype(dtype), None
    x = without_derivative(x)
    return fp8.quantize(x, dtype, fp8.amax(x) if ranges is None else ranges[slot])


def _multiply(a: _Operand, b: _Operand, sum_axes: tuple[int, int]) -> jax.Array:
    """Contracts one of each operand's last two axes, accumulating in float32."""
    batch = tuple(range(a[0].ndim - 2))
    lhs_sum, rhs_sum = ((len(batch) + axis,) for axis in sum_axes)
    dimensions = ((lhs_sum, rhs_sum), (batch, batch))
    product = lax.dot_general(a[0], b[0], dimensions, preferred_element_type=jnp.float32)
    return product if a[1] is None or b[1] is None else product * a[1] * b[1]


# Plain autodiff would run the backward matmuls in the result's dtype, which is float32.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(policy: Policy, a: jax.Array, b: jax.Array, ranges: jax.Array | None) -> jax.Array:
    return _matmul_forward(policy, a, b, ranges)[0]


def _matmul_forward(
    policy: Policy, a: jax.Array, b: jax.Array, ranges: jax.Array | None
) -> tuple[jax.Array, _Residuals]:
    low_a = _round(a, policy.forward_dtype, ranges, 0)
    low_b = _round(b, policy.forward_dtype, ranges, 1)
    seen = () if ranges is None else (fp8.amax(a), fp8.amax(b))
    return _multiply(low_a, low_b, (1, 0)), (low_a, low_b, ranges, seen)


def _matmul_backward(
    policy: Policy, residuals: _Residuals, gradient: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    low_a, low_b, ranges, seen = residuals
    low_g = _round(gradient, policy.gradient_dtype, ranges, 2)
    observed = None if ranges is None else jnp.stack([*seen, fp8.amax(gradient)])
    return _multiply(low_g, low_b, (1, 1)), _multiply(low_a, low_g, (0, 0)), observed


_matmul.defvjp(_matmul_forward, _matmul_backward)


# The jit is for its cache: layers of one shape are traced and differentiated once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def low_dot(
    policy: Policy,
    dimensions: lax.DotDimensionNumbers,
    sizes: tuple[int, ...],
    lhs: jax.Array,
    rhs: jax.Array,
    ranges: jax.Array | None,
) -> jax.Array:
    """Computes a dot_general as a plain matmul, for which fast low-precision kernels exist."""
    (lhs_sum, rhs_sum), (lhs_batch, rhs_batch) = dimensions
    lhs_free = _free_axes(lhs.ndim, lhs_sum, lhs_batch)
    rhs_free = _free_axes(rhs.ndim, rhs_sum, rhs_batch)
    batch, m, k, n = sizes
    lead = () if batch == 1 else (batch,)
    a = lhs.astype(jnp.float32).transpose(*lhs_batch, *lhs_free, *lhs_sum).reshape(*lead, m, k)
    b = rhs.astype(jnp.float32).transpose(*rhs_batch, *rhs_sum, *rhs_free).reshape(*lead, k, n)
    shape = [lhs.shape[i] for i in (*lhs_batch, *lhs_free)] + [rhs.shape[i] for i in rhs_free]
    return _matmul(policy, a, b, ranges).reshape(shape)


def low_convolution(
    policy: Policy, equation: core.JaxprEqn, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    """Computes a convolution with operands and result in low precision.

    cuDNN has no 16-bit convolution with a float32 result. With this result, plain autodiff keeps
    the backward convolutions in low precision too.
    """
    operands = (jnp.asarray(x).astype(policy.forward_dtype) for x in (lhs, rhs))
    return equation.primitive.bind(*operands, **{**equation.params, "preferred_element_type": None})
