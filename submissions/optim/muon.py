"""Momentum, orthogonalised by a Newton-Schulz iteration."""

import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import DTypeLike

from .blocks import block_norms, stack, unstack
from .dtypes import in_float32
from .matrix_sharding import UNSHARDED, MatrixSharding
from .moments import ema, zeros_like
from .trees import Params, Scalar, Updates, as_float, refuse_complex

# An odd quintic that is as steep at 0 as it can be while keeping [0, 1] within about [0, 1.2].
# It does not converge; five steps put all singular values above 0.002 between 0.68 and 1.21.
_A, _B, _C = 3.4445, -4.775, 2.0315
_ADAM_RMS = 0.2  # The typical RMS of Adam's updates.


class ScaleByMuonState(NamedTuple):
    """The momentum."""

    mu: Updates


def orthogonalize(
    x: jax.Array,
    steps: int = 5,
    dtype: DTypeLike = jnp.float32,
    *,
    spread: MatrixSharding = UNSHARDED,
) -> jax.Array:
    """Pushes the singular values of each matrix in `x` towards 1. Zero stays zero.

    The matmuls take operands in `dtype` and accumulate in float32.
    """
    refuse_complex(x, "the Newton-Schulz iteration")
    return _newton_schulz(x, steps, dtype, spread).astype(x.dtype)


def _newton_schulz(
    x: jax.Array, steps: int, dtype: DTypeLike, spread: MatrixSharding, eps: Scalar = 0.0
) -> jax.Array:
    """Orthogonalises `x`. The result stays in `dtype`, which is cheaper to send between devices."""
    if x.shape[-2] > x.shape[-1]:  # The Gram matrix should be the smaller one.
        return _newton_schulz(x.mT, steps, dtype, spread, eps).mT

    def product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return spread.shard(jnp.einsum(subscripts, a, b))

    def iterate(_: int, x: jax.Array) -> jax.Array:
        # As (A I + B X Xᵀ + C (X Xᵀ)²) X, the last product is the result, which saves a pass.
        gram = product("...ik,...jk->...ij", x, x)
        square = jnp.einsum("...ik,...kj->...ij", gram, gram, preferred_element_type=jnp.float32)
        eye = jnp.broadcast_to(jnp.eye(gram.shape[-1], dtype=jnp.float32), gram.shape)
        factor = _A * eye + _B * gram.astype(jnp.float32) + _C * spread.shard(square)
        return product("...ik,...kj->...ij", factor.astype(dtype), x)

    # Dividing by the largest entry first keeps the squares in the norm within float32's range.
    x = x.astype(jnp.float32)
    tiny = float(jnp.finfo(jnp.float32).tiny)
    largest = lax.stop_gradient(jnp.max(jnp.abs(x), axis=(-2, -1), keepdims=True))  # It cancels.
    unit = x / jnp.maximum(largest, jnp.maximum(as_float(eps), tiny))
    unit /= jnp.maximum(block_norms(unit), 1)
    return lax.fori_loop(0, steps, iterate, unit.astype(dtype))


def scale_by_muon(
    momentum: Scalar = 0.95,
    nesterov: bool = True,
    steps: int = 5,
    scaling: Literal["match_rms", "spectral"] = "match_rms",
    dtype: DTypeLike = jnp.float32,
    *,
    eps: Scalar = 1e-8,
    spread: MatrixSharding = UNSHARDED,
) -> optax.GradientTransformation:
    """Returns Muon's direction (Jordan et al. 2024) for each matrix; see `on_matrices`.

        M ← momentum M + (1 − momentum) G
        X = momentum M + (1 − momentum) G with `nesterov`, or else M;  X ← X / ‖X‖
        X ← 3.4445 X − 4.775 (X Xᵀ) X + 2.0315 (X Xᵀ)² X,  `steps` times
        U = X · scale

    Args:
        momentum: Decay of the gradient's average.
        nesterov: Whether to look one step ahead.
        steps: The number of Newton-Schulz iterations.
        scaling: "match_rms" multiplies by 0.2 sqrt(max(fan-in, fan-out)), so that Adam's learning
            rate and weight decay carry over (Liu et al. 2025, arXiv 2502.16982). "spectral" is the
            original's sqrt(max(1, fan-out / fan-in)).
        dtype: The dtype in which the iteration multiplies.
        eps: A momentum whose norm is below this is not scaled up to 1. So a matrix whose gradient
            has stopped comes to rest.
        spread: Shards the work on the stacks of matrices over the devices.
    """
    if scaling not in ("match_rms", "spectral"):
        raise ValueError(f'scaling must be "match_rms" or "spectral", not {scaling!r}.')

    def scaled(x: jax.Array) -> jax.Array:
        if scaling == "match_rms":
            return x * (_ADAM_RMS * math.sqrt(max(x.shape)))
        return x * math.sqrt(max(1, x.shape[1] / x.shape[0]))

    def init(params: Params) -> ScaleByMuonState:
        return ScaleByMuonState(mu=zeros_like(params))

    def update(
        grads: Updates, state: ScaleByMuonState, params: Params | None = None
    ) -> tuple[Updates, ScaleByMuonState]:
        mu = ema(state.mu, grads, momentum)
        ahead = ema(mu, grads, momentum) if nesterov else mu
        if jnp.dtype(dtype) == jnp.bfloat16:  # It has float32's range, and half as much to send.
            ahead = jax.tree.map(lambda m: m.astype(dtype), ahead)
        stacks = spread.stack_and_shard(stack, ahead)
        stacks = {
            key: spread.replicate(_newton_schulz(blocks, steps, dtype, spread, eps))
            for key, blocks in stacks.items()
        }
        return jax.tree.map(scaled, unstack(stacks, grads)), ScaleByMuonState(mu)

    return in_float32(init, update, on_matrices=True)
