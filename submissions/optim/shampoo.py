"""Blocked Shampoo with grafting."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from .blocks import BlockSize, Stacks, block_norms, stack, unstack
from .dtypes import transformation
from .factors import Sides, grams, identities, inverse_roots
from .matrix_sharding import UNSHARDED, MatrixSharding, every
from .moments import adam_direction, ema, ema_weight, square, zeros_like
from .trees import Params, Scalar, Updates, as_float, zero_count


class GraftState(NamedTuple):
    steps: jax.Array
    mu: Updates
    nu: Updates | None  # None for SGD.


class ScaleByShampooState(NamedTuple):
    graft: GraftState
    factors: dict[str, Sides]
    roots: dict[str, Sides]


def scale_by_graft(
    b1: Scalar, b2: Scalar, eps: Scalar, nesterov: bool, method: Literal["adam", "sgd"]
) -> optax.GradientTransformation:
    """The method that Shampoo takes its step lengths from, alone: for the other leaves."""
    if method not in ("adam", "sgd"):
        raise ValueError(f'grafting must be "adam" or "sgd", not {method!r}.')

    def init(params: Params) -> GraftState:
        nu = zeros_like(params) if method == "adam" else None
        return GraftState(zero_count(), zeros_like(params), nu)

    def update(
        grads: Updates, state: GraftState, params: Params | None = None
    ) -> tuple[Updates, GraftState]:
        steps, mu = state.steps + 1, ema(state.mu, grads, b1)
        momentum = ema(mu, grads, b1) if nesterov else mu
        if method == "sgd":
            return jax.tree.map(lambda m: m / ema_weight(b1, steps), momentum), GraftState(
                steps, mu, None
            )
        nu = ema(state.nu, square(grads), b2)
        return adam_direction(momentum, nu, b1, b2, eps, steps), GraftState(steps, mu, nu)

    return transformation(init, update)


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
    """Shampoo (Gupta et al. 2018, arXiv 1802.09568) as in Shi et al. 2023, arXiv 2309.06497.

    For leaves of rank 2; see `on_matrices`. Each block moves along `L^-power M R^-power`, where M,
    L and R are averages of G, G Gᵀ and Gᵀ G, and as far as the grafted method would move it.

    Args:
        b1: Decay of M.
        b2: Decay of L, of R, and of Adam's second moment.
        eps: Added to the eigenvalues of L and R.
        nesterov: Whether M looks one step ahead, as NAdam's does.
        block_size: Longer sides are cut into pieces of this size and a remainder.
        root_interval: Steps between computations of the roots.
        start_step: The step of the first roots; by default `root_interval`. Until then the grafted
            method runs alone.
        power: 1/4 in the paper; 1/2 whitens more strongly.
        grafting: The method that sets each block's step length.
        grafting_eps: Adam's epsilon.
        spread: Lays a stack of matrices out over devices, to share the work on it.
    """
    graft = scale_by_graft(b1, b2, grafting_eps, nesterov, grafting)
    start = jnp.maximum(as_float(root_interval if start_step is None else start_step), 1)

    def init(params: Params) -> ScaleByShampooState:
        roots = {key: identities(blocks.shape) for key, blocks in stack(params, block_size).items()}
        return ScaleByShampooState(graft.init(params), zeros_like(roots), roots)

    def update(
        grads: Updates, state: ScaleByShampooState, params: Params | None = None
    ) -> tuple[Updates, ScaleByShampooState]:
        grafted, moments = graft.update(grads, state.graft)
        steps, mu, _ = moments
        momentum = ema(mu, grads, b1) if nesterov else mu

        def stacked(matrices: Updates) -> Stacks:
            return spread.stack_and_shard(lambda whole: stack(whole, block_size), matrices)

        seen = {key: grams(blocks) for key, blocks in stacked(grads).items()}
        factors = ema(state.factors, seen, b2)
        epsilon = eps * ema_weight(b2, steps)  # The same as removing the factors' bias.

        def recompute(roots: dict[str, Sides]) -> dict[str, Sides]:
            return inverse_roots(factors, power, epsilon, roots, spread)

        (on_interval, idle_steps), to_start = every(root_interval, steps), start - as_float(steps)
        due = (to_start == 0) | ((to_start < 0) & on_interval)
        idle_steps = jnp.where(to_start > 0, jnp.ceil(to_start) - 1, idle_steps)
        roots = spread.when(due, recompute, state.roots, idle_steps)

        def precondition(m: jax.Array, grafted: jax.Array, root: Sides) -> jax.Array:
            direction = spread.shard(root.left @ m @ root.right)
            norm = block_norms(direction)
            use = (to_start <= 0) & (norm > 0)
            scale = block_norms(grafted) / jnp.where(use, norm, 1)  # `jax.grad` sees both sides.
            return spread.shard(jnp.where(use, direction * scale, grafted))

        stacks = spread.replicate(
            jax.tree.map(precondition, stacked(momentum), stacked(grafted), roots)
        )
        return unstack(stacks, grads, block_size), ScaleByShampooState(moments, factors, roots)

    return transformation(init, update, on_matrices=True)
