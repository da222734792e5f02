"""The Adam family: directions that divide a momentum by the root of a second moment."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from .chains import with_named_extra_args
from .dtypes import transformation
from .moments import adam_direction, ema, ema_weight, safe_sqrt, square, zeros_like
from .trees import Params, Scalar, Updates, as_float, cast_like, widened, zero_count

_SMALLEST_SHARE = 1e-3  # The cautious paper's bound on how far the survivors are scaled up.


class BASELINE:
    """The settings of the benchmark's self-tuning NAdamW."""

    learning_rate, weight_decay, warmup_factor = 1.7486387539278373e-3, 0.08121616522670176, 0.02
    beta1, beta2 = 0.93266073836, 0.9955159689799007


class ScaleByNadamState(NamedTuple):
    steps: jax.Array
    mu: Updates
    nu: Updates


def scale_by_nadam(
    b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> optax.GradientTransformation:
    """NAdam as in Dahl et al. 2023, "Benchmarking Neural Network Training Algorithms".

    The look-ahead momentum is divided as a whole by `1 - b1**t`. `optax.nadam` corrects its two
    terms separately, so rates tuned for one do not give the same run with the other.
    """

    def init(params: Params) -> ScaleByNadamState:
        return ScaleByNadamState(zero_count(), zeros_like(params), zeros_like(params))

    def update(
        grads: Updates, state: ScaleByNadamState, params: Params | None = None
    ) -> tuple[Updates, ScaleByNadamState]:
        steps = state.steps + 1
        mu, nu = ema(state.mu, grads, b1), ema(state.nu, square(grads), b2)
        direction = adam_direction(ema(mu, grads, b1), nu, b1, b2, eps, steps)
        return direction, ScaleByNadamState(steps, mu, nu)

    return transformation(init, update)


class ScaleByQhadamState(NamedTuple):
    steps: jax.Array
    mu: Updates
    nu: Updates


def scale_by_qhadam(
    b1: Scalar = 0.9, b2: Scalar = 0.99, eps: Scalar = 1e-8, gradient_share: Scalar = 0.25
) -> optax.GradientTransformation:
    """Quasi-hyperbolic Adam (Ma and Yarats 2018, arXiv 1810.06801), with ν₂ = 1.

    `gradient_share` is 1 - ν₁. At 0 this is Adam, and at `1 - b1` nearly NAdam. A larger share
    answers fast to oscillation while the momentum stays long.
    """

    def init(params: Params) -> ScaleByQhadamState:
        return ScaleByQhadamState(zero_count(), zeros_like(params), zeros_like(params))

    def update(
        grads: Updates, state: ScaleByQhadamState, params: Params | None = None
    ) -> tuple[Updates, ScaleByQhadamState]:
        steps = state.steps + 1
        mu, nu = ema(state.mu, grads, b1), ema(state.nu, square(grads), b2)
        first, second = (1 - gradient_share) / ema_weight(b1, steps), 1 / ema_weight(b2, steps)

        def direction(g: jax.Array, m: jax.Array, v: jax.Array) -> jax.Array:
            return (first * m + gradient_share * g) / (safe_sqrt(second * v) + eps)

        return jax.tree.map(direction, grads, mu, nu), ScaleByQhadamState(steps, mu, nu)

    return transformation(init, update)


class ScaleByAdemamixState(NamedTuple):
    steps: jax.Array
    fast: Updates
    slow: Updates
    nu: Updates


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

    def init(params: Params) -> ScaleByAdemamixState:
        return ScaleByAdemamixState(zero_count(), *(zeros_like(params) for _ in range(3)))

    def update(
        grads: Updates, state: ScaleByAdemamixState, params: Params | None = None
    ) -> tuple[Updates, ScaleByAdemamixState]:
        steps = state.steps + 1

        def ramp(warmup_steps: Scalar) -> jax.Array:
            return jnp.minimum(as_float(steps) / jnp.maximum(as_float(warmup_steps), 1), 1)

        start, end = (-1 / jnp.log(decay) for decay in (b1, b3))  # Half-lives, up to a factor.
        lifetime = start + ramp(b3_warmup_steps) * (end - start)
        fast, nu = ema(state.fast, grads, b1), ema(state.nu, square(grads), b2)
        slow = ema(state.slow, grads, jnp.exp(-1 / lifetime))
        # `adam_direction` will divide the sum by the fast momentum's weight.
        share = alpha * ramp(alpha_warmup_steps) * ema_weight(b1, steps)
        combined = jax.tree.map(lambda f, s: f + share * s, fast, slow)
        direction = adam_direction(combined, nu, b1, b2, eps, steps)
        return direction, ScaleByAdemamixState(steps, fast, slow, nu)

    return transformation(init, update)


class ScheduleFreeState(NamedTuple):
    steps: jax.Array
    top_rate: jax.Array
    weight_sum: jax.Array
    z: Params
    nu: Updates


def schedule_free_adamw(
    learning_rate: Scalar | optax.Schedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: optax.GradientTransformation | Scalar = 0.0,
) -> optax.GradientTransformation:
    """Schedule-free AdamW (Defazio et al. 2024, arXiv 2405.15682).

    The iterate z takes Adam steps without momentum; x averages z with weights that go as the
    squared rate; and the parameters are y = b1 x + (1 - b1) z, where gradients and decay are taken.
    Evaluate x, from `schedule_free_eval_params`. `b1` must be above 0, since x is not stored.

    `weight_decay` is a number, or a stateless transformation that adds the decay to a direction.
    """
    is_number = not hasattr(weight_decay, "update")
    decay: optax.GradientTransformation = (
        optax.add_decayed_weights(weight_decay) if is_number else weight_decay
    )

    def init(params: Params) -> ScheduleFreeState:
        z = jax.tree.map(jnp.copy, params)  # Sharing their buffers would break donation.
        return ScheduleFreeState(zero_count(), as_float(0), as_float(0), z, zeros_like(params))

    def update(
        grads: Updates, state: ScheduleFreeState, params: Params | None = None
    ) -> tuple[Updates, ScheduleFreeState]:
        if params is None:
            raise ValueError(
                "schedule_free_adamw needs the parameters: update(grads, state, params)."
            )
        rate = as_float(learning_rate(state.steps) if callable(learning_rate) else learning_rate)
        steps, top_rate = state.steps + 1, jnp.maximum(state.top_rate, rate)
        weight_sum = state.weight_sum + top_rate**2
        share = top_rate**2 / jnp.where(weight_sum > 0, weight_sum, 1)  # A warm-up starts at 0.

        nu, unbias = ema(state.nu, square(grads), b2), 1 / ema_weight(b2, steps)
        direction = jax.tree.map(lambda g, v: g / (jnp.sqrt(v * unbias) + eps), grads, nu)
        direction, _ = decay.update(direction, decay.init(params), params)
        z = jax.tree.map(lambda z, d: (z - rate * d).astype(z.dtype), state.z, direction)
        reach = rate * (1 - b1 * (1 - share))
        updates = jax.tree.map(
            lambda y, z, d: share * (z - y) - reach * d, params, state.z, direction
        )
        return updates, ScheduleFreeState(steps, top_rate, weight_sum, z, nu)

    return transformation(init, update)


def schedule_free_eval_params(state: ScheduleFreeState, params: Params, b1: Scalar = 0.9) -> Params:
    """The average x. Batch-norm statistics gathered during training belong to y, not to it."""
    average = jax.tree.map(lambda y, z: y + (1 - b1) / b1 * (y - z), widened(params), state.z)
    return cast_like(average, params)


def cautious(direction: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """The cautious form of a `scale_by_*` transformation (Liang et al. 2024, arXiv 2411.16085).

    Each leaf is divided by the share of its entries that survive, which keeps its magnitude.
    """
    inner = with_named_extra_args(direction)

    def mask(update: jax.Array, grad: jax.Array) -> jax.Array:
        agrees = jnp.real(widened(update) * jnp.conj(widened(grad))) > 0
        share = jnp.maximum(agrees.mean(), _SMALLEST_SHARE)
        return jnp.where(agrees, update, 0) / share.astype(update.dtype)

    def update(
        grads: Updates, state: optax.OptState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, optax.OptState]:
        updates, state = inner.update(grads, state, params, **extra)
        return jax.tree.map(mask, updates, grads), state

    return optax.GradientTransformationExtraArgs(direction.init, update)
