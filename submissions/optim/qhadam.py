"""Adam whose numerator mixes the momentum with the newest gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ._common import Scalar, Tree, ema, ema_weight, square, zero_count, zeros_like


class ScaleByQhadamState(NamedTuple):
    steps: jax.Array
    mu: Tree
    nu: Tree


def scale_by_qhadam(
    b1: Scalar = 0.9, b2: Scalar = 0.99, eps: Scalar = 1e-8, gradient_share: Scalar = 0.25
) -> optax.GradientTransformation:
    """Quasi-hyperbolic Adam (Ma and Yarats 2018, arXiv 1810.06801), with ν₂ = 1.

    `gradient_share` is 1 - ν₁. At 0 this is Adam, and at `1 - b1` nearly NAdam. A larger share
    answers fast to oscillation while the momentum stays long.
    """

    def init(params: Tree) -> ScaleByQhadamState:
        return ScaleByQhadamState(zero_count(), zeros_like(params), zeros_like(params))

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        steps = state.steps + 1
        mu, nu = ema(state.mu, grads, b1), ema(state.nu, square(grads), b2)
        first, second = (1 - gradient_share) / ema_weight(b1, steps), 1 / ema_weight(b2, steps)

        def direction(g: jax.Array, m: jax.Array, v: jax.Array) -> jax.Array:
            return (first * m + gradient_share * g) / (jnp.sqrt(second * v) + eps)

        return jax.tree.map(direction, grads, mu, nu), ScaleByQhadamState(steps, mu, nu)

    return optax.GradientTransformation(init, update)
