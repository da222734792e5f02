"""Adam with Nesterov momentum."""

import optax

from ._common import Scalar, Tree, adam_direction, ema, square, zero_count, zeros_like


def scale_by_nadam(
    b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> optax.GradientTransformation:
    """NAdam as in Dahl et al. 2023, "Benchmarking Neural Network Training Algorithms".

    The look-ahead momentum is divided as a whole by `1 - b1**t`. `optax.nadam` corrects its two
    terms separately, so rates tuned for one do not give the same run with the other.
    """

    def init(params: Tree) -> optax.ScaleByAdamState:
        return optax.ScaleByAdamState(zero_count(), zeros_like(params), zeros_like(params))

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        count = state.count + 1
        mu, nu = ema(state.mu, grads, b1), ema(state.nu, square(grads), b2)
        direction = adam_direction(ema(mu, grads, b1), nu, b1, b2, eps, count)
        return direction, optax.ScaleByAdamState(count, mu, nu)

    return optax.GradientTransformation(init, update)
