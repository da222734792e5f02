"""Adam with a second, slow momentum."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ._common import Scalar, Tree, adam_direction, ema, ema_weight, square, zero_count, zeros_like


class ScaleByAdemamixState(NamedTuple):
    steps: jax.Array
    fast: Tree
    slow: Tree
    nu: Tree


def scale_by_ademamix(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    b3: Scalar = 0.9999,
    alpha: Scalar = 5.0,
    eps: Scalar = 1e-8,
    alpha_warmup_steps: Scalar = 0,
    b3_warmup_steps: Scalar = 0,
) -> optax.GradientTransformation:
    """AdEMAMix (Pagliardini et al. 2024, arXiv 2409.03137).

    The slow momentum, of decay `b3`, is weighted by `alpha` and gets no bias correction. During
    their warm-ups `alpha` rises linearly from 0, and the half-life of `b3` from that of `b1`.
    """

    def init(params: Tree) -> ScaleByAdemamixState:
        return ScaleByAdemamixState(zero_count(), *(zeros_like(params) for _ in range(3)))

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        steps = state.steps + 1

        def ramp(warmup_steps: Scalar) -> jax.Array:
            return jnp.minimum(steps / jnp.maximum(warmup_steps, 1), 1)

        start, end = (-1 / jnp.log(decay) for decay in (b1, b3))  # Half-lives, up to a factor.
        lifetime = start + ramp(b3_warmup_steps) * (end - start)
        fast, nu = ema(state.fast, grads, b1), ema(state.nu, square(grads), b2)
        slow = ema(state.slow, grads, jnp.exp(-1 / lifetime))
        # `adam_direction` will divide the sum by the fast momentum's weight.
        share = alpha * ramp(alpha_warmup_steps) * ema_weight(b1, steps)
        mixed = jax.tree.map(lambda f, s: f + share * s, fast, slow)
        direction = adam_direction(mixed, nu, b1, b2, eps, steps)
        return direction, ScaleByAdemamixState(steps, fast, slow, nu)

    return optax.GradientTransformation(init, update)
