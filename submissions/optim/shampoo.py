"""Blocked Shampoo with grafting."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from .blocks import BlockSize, Stacks, block_norms, stack, unstack
from .decompositions import inverse_roots
from .dtypes import in_float32
from .factors import FactorPair, grams, identities
from .matrix_sharding import UNSHARDED, MatrixSharding, due_every
from .moments import adam_direction, ema, ema_weight, square, zeros_like
from .trees import Params, Scalar, Updates, as_float, zero_count


class GraftState(NamedTuple):
    """The number of updates, and the grafted method's moments."""

    steps: jax.Array
    mu: Updates
    nu: Updates | None  # None for SGD.


class ScaleByShampooState(NamedTuple):
    """The grafted method's state, and each block's Kronecker factors and their inverse roots."""

    graft: GraftState
    factors: dict[str, FactorPair]
    roots: dict[str, FactorPair]


def scale_by_graft(
    b1: Scalar, b2: Scalar, eps: Scalar, nesterov: bool, method: Literal["adam", "sgd"]
) -> optax.GradientTransformation:
    """Returns the direction of the method that Shampoo grafts from, to train the other leaves.

    See Shi et al. 2023, arXiv 2309.06497.

        m ← b1 m + (1 − b1) g
        m̂ = (b1 m + (1 − b1) g with `nesterov`, or else m) / (1 − b1^t)
        u = m̂ for SGD, or m̂ / (√(v / (1 − b2^t)) + eps) for Adam, where v ← b2 v + (1 − b2) g²

    Args:
        b1: Decay of the first moment m.
        b2: Decay of the second moment v.
        eps: Added to the denominator.
        nesterov: Whether the momentum looks one step ahead.
        method: "adam" or "sgd".
    """
    if method not in ("adam", "sgd"):
        raise ValueError(f'grafting must be "adam" or "sgd", not {method!r}.')

    def init(params: Params) -> GraftState:
        nu = zeros_like(params) if method == "adam" else None
        return GraftState(zero_count(), zeros_like(params), nu)

    def update(
        grads: Updates, state: GraftState, params: Params | None = None
    ) -> tuple[Updates, GraftState]:
        steps = state.steps + 1
        mu = ema(state.mu, grads, b1)
        momentum = ema(mu, grads, b1) if nesterov else mu
        if method == "sgd":
            direction = jax.tree.map(lambda m: m / ema_weight(b1, steps), momentum)
            return direction, GraftState(steps, mu, nu=None)
        nu = ema(state.nu, square(grads), b2)
        return adam_direction(momentum, nu, b1, b2, eps, steps), GraftState(steps, mu, nu)

    return in_float32(init, update)


def scale_by_shampoo(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    *,
    nesterov: bool = False,
    block_size: BlockSize = 1024,
    root_interval: Scalar = 100,
    start_step: Scalar | None = None,
    power: Scalar = 0.25,
    grafting: Literal["adam", "sgd"] = "adam",
    grafting_eps: Scalar = 1e-8,
    spread: MatrixSharding = UNSHARDED,
) -> optax.GradientTransformation:
    """Returns Shampoo's direction (Gupta et al. 2018, arXiv 1802.09568); see `on_matrices`.

    It follows Shi et al. 2023, arXiv 2309.06497. For each block's gradient G:

        M ← EMA(G),  L ← EMA(G Gᵀ),  R ← EMA(Gᵀ G)
        P = (L + eps I)^-power M (R + eps I)^-power
        U = P ‖A‖ / ‖P‖,  where A is the direction of `scale_by_graft`

    Args:
        b1: Decay of M.
        b2: Decay of L, of R, and of Adam's second moment.
        eps: Added to the eigenvalues of L and R.
        nesterov: Whether M looks one step ahead, as NAdam's does.
        block_size: A block's longest side. Larger matrices are cut into blocks.
        root_interval: Steps between computations of the roots.
        start_step: The step of the first roots; by default `root_interval`. Until then the grafted
            method runs alone.
        power: 1/4 in the paper; 1/2 whitens more strongly.
        grafting: The method that sets each block's step length.
        grafting_eps: Adam's epsilon.
        spread: Shards the work on the stacks of matrices over the devices.
    """
    graft = scale_by_graft(b1=b1, b2=b2, eps=grafting_eps, nesterov=nesterov, method=grafting)
    start = jnp.maximum(as_float(root_interval if start_step is None else start_step), 1)

    def init(params: Params) -> ScaleByShampooState:
        roots = {key: identities(blocks.shape) for key, blocks in stack(params, block_size).items()}
        return ScaleByShampooState(graft=graft.init(params), factors=zeros_like(roots), roots=roots)

    def update(
        grads: Updates, state: ScaleByShampooState, params: Params | None = None
    ) -> tuple[Updates, ScaleByShampooState]:
        grafted, moments = graft.update(grads, state.graft)
        steps, mu, _ = moments
        momentum = ema(mu, grads, b1) if nesterov else mu

        def stacked(matrices: Updates) -> Stacks:
            return spread.stack_and_shard(lambda whole: stack(whole, block_size), matrices)

        new_grams = {key: grams(blocks) for key, blocks in stacked(grads).items()}
        factors = ema(state.factors, new_grams, b2)
        epsilon = eps * ema_weight(b2, steps)  # The same as removing the factors' bias.

        def recompute(roots: dict[str, FactorPair]) -> dict[str, FactorPair]:
            return inverse_roots(factors, power, epsilon, roots, spread)

        on_interval, idle_steps = due_every(root_interval, steps)
        to_start = start - as_float(steps)
        due = (to_start == 0) | ((to_start < 0) & on_interval)
        idle_steps = jnp.where(to_start > 0, jnp.ceil(to_start) - 1, idle_steps)
        roots = spread.when(due, recompute, state.roots, idle_steps)

        def precondition(m: jax.Array, grafted: jax.Array, root: FactorPair) -> jax.Array:
            direction = spread.shard(root.left @ m @ root.right)
            norm = block_norms(direction)
            use = (to_start <= 0) & (norm > 0)
            scale = block_norms(grafted) / jnp.where(use, norm, 1)  # 0 / 0 would reach `jax.grad`.
            return spread.shard(jnp.where(use, direction * scale, grafted))

        stacks = spread.replicate(
            jax.tree.map(precondition, stacked(momentum), stacked(grafted), roots)
        )
        return unstack(stacks, grads, block_size), ScaleByShampooState(moments, factors, roots)

    return in_float32(init, update, on_matrices=True)
