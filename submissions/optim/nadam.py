"""Adam with Nesterov momentum."""

from typing import NamedTuple

import jax
import optax

from ._common import Scalar, Tree, adam_direction, ema, square, zero_count, zeros_like


class ScaleByNadamState(NamedTuple):
    steps: jax.Array
    mu: Tree
    nu: Tree


def scale_by_nadam(
    b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> optax.GradientTransformation:
    """NAdam as in Dahl et al. 2023, "Benchmarking Neural Network Training Algorithms".

    The look-ahead momentum is divided as a whole by `1 - b1**t`. `optax.nadam` corrects its two
    terms separately, so rates tuned for one do not give the same run with the other.
    """

    def init(params: Tree) -> ScaleByNadamState:
        return ScaleByNadamState(zero_count(), zeros_like(params), zeros_like(params))

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        steps = state.steps + 1
        mu, nu = ema(state.mu, grads, b1), ema(state.nu, square(grads), b2)
        direction = adam_direction(ema(mu, grads, b1), nu, b1, b2, eps, steps)
        return direction, ScaleByNadamState(steps, mu, nu)

    return optax.GradientTransformation(init, update)
