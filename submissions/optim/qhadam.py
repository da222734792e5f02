"""Quasi-hyperbolic Adam, which mixes the newest gradient into Adam's momentum."""

from typing import NamedTuple

import jax
import optax

from .dtypes import in_float32
from .moments import ema, ema_weight, safe_sqrt, square, zeros_like
from .trees import Params, Scalar, Updates, zero_count


class ScaleByQhadamState(NamedTuple):
    """The number of updates, and the first and second moments."""

    steps: jax.Array
    mu: Updates
    nu: Updates


def scale_by_qhadam(
    b1: Scalar = 0.9, b2: Scalar = 0.99, eps: Scalar = 1e-8, gradient_share: Scalar = 0.25
) -> optax.GradientTransformation:
    """Returns QHAdam's direction (Ma and Yarats 2018, arXiv 1810.06801), with ν₂ = 1.

        m ← b1 m + (1 − b1) g
        v ← b2 v + (1 − b2) g²
        u = (ν₁ m / (1 − b1^t) + (1 − ν₁) g) / (√(v / (1 − b2^t)) + eps)

    Args:
        b1: Decay of the first moment m.
        b2: Decay of the second moment v.
        eps: Added to the denominator.
        gradient_share: 1 − ν₁, the newest gradient's weight. At 0 this is Adam, and at 1 − b1
            nearly NAdam. A larger weight damps oscillations without shortening the momentum.
    """

    def init(params: Params) -> ScaleByQhadamState:
        return ScaleByQhadamState(steps=zero_count(), mu=zeros_like(params), nu=zeros_like(params))

    def update(
        grads: Updates, state: ScaleByQhadamState, params: Params | None = None
    ) -> tuple[Updates, ScaleByQhadamState]:
        steps = state.steps + 1
        mu = ema(state.mu, grads, b1)
        nu = ema(state.nu, square(grads), b2)
        mu_scale = (1 - gradient_share) / ema_weight(b1, steps)
        nu_scale = 1 / ema_weight(b2, steps)

        def direction(g: jax.Array, m: jax.Array, v: jax.Array) -> jax.Array:
            return (mu_scale * m + gradient_share * g) / (safe_sqrt(nu_scale * v) + eps)

        return jax.tree.map(direction, grads, mu, nu), ScaleByQhadamState(steps, mu, nu)

    return in_float32(init, update)
