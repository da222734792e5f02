"""KL-SOAP: Adam in the eigenbasis of Kronecker factors that minimise a KL divergence."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from .blocks import BlockSize, Stacks, stack, unstack
from .decompositions import eigenvectors
from .dtypes import in_float32
from .factors import FactorPair, from_eigenbasis, identities, to_eigenbasis, updated_eigenbases
from .matrix_sharding import UNSHARDED, MatrixSharding, due_every
from .moments import adam_direction, ema, square, zeros_like
from .trees import Params, Scalar, Updates, as_float, zero_count

# These three are the values in the authors' code.
_FIRST_EIGENVALUE = 0.1
_SHORTEST_SIDE, _LONGEST_SIDE = 10, 4000


class ScaleByKlSoapState(NamedTuple):
    """The moments and the factors are kept in the eigenbasis, so a step rotates G only once."""

    steps: jax.Array
    mu: Stacks
    nu: Stacks
    factors: dict[str, FactorPair]
    eigenvalues: dict[str, FactorPair]  # A vector for each block and side.
    bases: dict[str, FactorPair]


def _bounded(eigenvalues: jax.Array) -> jax.Array:
    """Returns max(λ, 1 / side²), so that a direction without gradients is not amplified."""
    side = min(max(eigenvalues.shape[-1], _SHORTEST_SIDE), _LONGEST_SIDE)
    return jnp.maximum(eigenvalues, side**-2)


def _whitened_grams(rotated: jax.Array, eigenvalues: FactorPair) -> FactorPair:
    """Returns G R⁻¹ Gᵀ / n and Gᵀ L⁻¹ G / m in the eigenbasis, where L and R count as diagonal."""
    _, rows, columns = rotated.shape
    right_whitened = rotated * lax.rsqrt(columns * eigenvalues.right)[:, None, :]
    left_whitened = rotated * lax.rsqrt(rows * eigenvalues.left)[:, :, None]
    return FactorPair(
        left=jnp.einsum("bik,bjk->bij", right_whitened, right_whitened),
        right=jnp.einsum("bki,bkj->bij", left_whitened, left_whitened),
    )


def _update_eigenbases(state: ScaleByKlSoapState, spread: MatrixSharding) -> ScaleByKlSoapState:
    """Finds new eigenbases, and expresses the momentum and the factors in them.

    The second moment and the eigenvalues can't be rotated. They stay with their columns.
    """
    bases = lax.cond(
        state.steps == 1,
        functools.partial(eigenvectors, spread=spread),
        functools.partial(updated_eigenbases, spread=spread),
        state.factors,
        state.bases,
    )
    # Any rounding here would stay in the factors, so a GPU must not multiply in TF32.
    with jax.default_matmul_precision("highest"):
        rotations = jax.tree.map(lambda old, new: old.mT @ new, state.bases, bases)
        factors = jax.tree.map(lambda f, r: r.mT @ f @ r, state.factors, rotations)
    mu = jax.tree.map(to_eigenbasis, state.mu, rotations)
    return state._replace(mu=mu, factors=factors, bases=bases)


def scale_by_kl_soap(
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    factor_decay: Scalar | None = None,
    block_size: BlockSize = 1024,
    basis_interval: Scalar = 10,
    basis_warmup_steps: Scalar = 30,
    spread: MatrixSharding = UNSHARDED,
) -> optax.GradientTransformation:
    """Returns KL-SOAP's direction (Lin et al. 2025, arXiv 2509.03378); see `on_matrices`.

    SOAP averages G Gᵀ and Gᵀ G. KL-SOAP whitens the gradient G, of m rows and n columns, by each
    Kronecker factor before it enters the other. With eigenbases Q and eigenvalues λ:

        U   = Q_L Adam(Q_Lᵀ G Q_R) Q_Rᵀ
        L   ← EMA(G R⁻¹ Gᵀ / n),  where R⁻¹ = Q_R diag(1 / λ_R) Q_Rᵀ
        λ_L ← EMA(diag(Q_Lᵀ G R⁻¹ Gᵀ Q_L) / n)
        Q_L ← qr(L Q_L),  once in `basis_interval` steps

    and likewise for R. As in the authors' code, the first gradient only sets the eigenbases, by
    an eigendecomposition, and its update is zero. Unlike that code, this removes the bias of
    Adam's moments, as SOAP does.

    Args:
        b1: Decay of Adam's first moment.
        b2: Decay of its second.
        eps: Adam's epsilon.
        factor_decay: Decay of the factors and of their eigenvalues; by default `b2`.
        block_size: A block's longest side. Larger matrices are cut into blocks.
        basis_interval: Steps between updates of the eigenbases.
        basis_warmup_steps: So many first steps all update the eigenbases, because one gradient
            determines them poorly and the factors change fastest then. The paper has 0.
        spread: Shards the work on the stacks of matrices over the devices.
    """
    decay = b2 if factor_decay is None else factor_decay

    def init(params: Params) -> ScaleByKlSoapState:
        stacks = stack(params, block_size)
        bases = {key: identities(blocks.shape) for key, blocks in stacks.items()}
        return ScaleByKlSoapState(
            steps=zero_count(),
            mu=zeros_like(stacks),
            nu=zeros_like(stacks),
            factors=zeros_like(bases),
            eigenvalues=jax.tree.map(lambda q: jnp.ones(q.shape[:2], q.dtype), bases),
            bases=bases,
        )

    def update(
        grads: Updates, state: ScaleByKlSoapState, params: Params | None = None
    ) -> tuple[Updates, ScaleByKlSoapState]:
        is_first = state.steps == 0
        stacks = spread.stack_and_shard(functools.partial(stack, block_size=block_size), grads)
        rotated = jax.tree.map(to_eigenbasis, stacks, state.bases)

        for_adam = jax.tree.map(lambda g: jnp.where(is_first, 0, g), rotated)
        mu = ema(state.mu, for_adam, b1)
        nu = ema(state.nu, square(for_adam), b2)
        direction = adam_direction(mu, nu, b1, b2, eps, count=jnp.maximum(state.steps, 1))
        direction = jax.tree.map(
            lambda d, q: spread.shard(from_eigenbasis(d, q)), direction, state.bases
        )

        def next_eigenvalues(old: jax.Array, gram: jax.Array) -> jax.Array:
            average = ema(old, jnp.diagonal(gram, axis1=1, axis2=2), decay)
            return jnp.where(is_first, _FIRST_EIGENVALUE, _bounded(average))

        grams = jax.tree.map(_whitened_grams, rotated, state.eigenvalues)
        new_state = ScaleByKlSoapState(
            steps=state.steps + 1,
            mu=mu,
            nu=nu,
            factors=ema(state.factors, grams, decay),
            eigenvalues=jax.tree.map(next_eigenvalues, state.eigenvalues, grams),
            bases=state.bases,
        )
        interval = jnp.where(as_float(state.steps) < basis_warmup_steps, 1, basis_interval)
        due, idle_steps = due_every(interval, state.steps)
        update_eigenbases = functools.partial(_update_eigenbases, spread=spread)
        new_state = spread.when(due, update_eigenbases, new_state, idle_steps)
        return unstack(spread.replicate(direction), grads, block_size), new_state

    return in_float32(init, update, on_matrices=True)
