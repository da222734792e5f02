"""NAdam, AdEMAMix, schedule-free AdamW, and the cautious mask."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from .chains import with_named_extra_args
from .dtypes import in_float32
from .moments import adam_direction, ema, ema_weight, square, zeros_like
from .trees import Params, Scalar, Updates, as_float, cast_like, widened, zero_count

_SMALLEST_FRACTION = 1e-3  # The cautious paper's bound on the divisor of a masked update.


class ScaleByNadamState(NamedTuple):
    """The number of updates, and the first and second moments."""

    steps: jax.Array
    mu: Updates
    nu: Updates


def scale_by_nadam(
    b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> optax.GradientTransformation:
    """Returns NAdam's direction, as in Dahl et al. 2023, arXiv 2306.07179.

        m ← b1 m + (1 − b1) g
        v ← b2 v + (1 − b2) g²
        u = (b1 m + (1 − b1) g) / (1 − b1^t) / (√(v / (1 − b2^t)) + eps)

    `optax.nadam` corrects the bias of the numerator's two terms separately, so the same learning
    rate does not give the same run there.

    Args:
        b1: Decay of the first moment m.
        b2: Decay of the second moment v.
        eps: Added to the denominator.
    """

    def init(params: Params) -> ScaleByNadamState:
        return ScaleByNadamState(steps=zero_count(), mu=zeros_like(params), nu=zeros_like(params))

    def update(
        grads: Updates, state: ScaleByNadamState, params: Params | None = None
    ) -> tuple[Updates, ScaleByNadamState]:
        steps = state.steps + 1
        mu = ema(state.mu, grads, b1)
        nu = ema(state.nu, square(grads), b2)
        look_ahead = ema(mu, grads, b1)
        direction = adam_direction(look_ahead, nu, b1, b2, eps, count=steps)
        return direction, ScaleByNadamState(steps, mu, nu)

    return in_float32(init, update)


class ScaleByAdemamixState(NamedTuple):
    """The number of updates, the two momenta, and the second moment."""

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
    """Returns AdEMAMix's direction (Pagliardini et al. 2024, arXiv 2409.03137).

        m ← b1 m + (1 − b1) g
        s ← b3 s + (1 − b3) g
        v ← b2 v + (1 − b2) g²
        u = (m / (1 − b1^t) + alpha s) / (√(v / (1 − b2^t)) + eps)

    Args:
        b1: Decay of the fast momentum m.
        b2: Decay of the second moment v.
        b3: Decay of the slow momentum s.
        alpha: Weight of the slow momentum.
        eps: Added to the denominator.
        alpha_warmup_steps: Steps in which `alpha` rises linearly from 0.
        b3_warmup_steps: Steps in which the half-life of `b3` rises linearly from that of `b1`.
    """

    def init(params: Params) -> ScaleByAdemamixState:
        return ScaleByAdemamixState(
            steps=zero_count(),
            fast=zeros_like(params),
            slow=zeros_like(params),
            nu=zeros_like(params),
        )

    def update(
        grads: Updates, state: ScaleByAdemamixState, params: Params | None = None
    ) -> tuple[Updates, ScaleByAdemamixState]:
        steps = state.steps + 1

        def ramp(warmup_steps: Scalar) -> jax.Array:
            return jnp.minimum(as_float(steps) / jnp.maximum(as_float(warmup_steps), 1), 1)

        start, end = (-1 / jnp.log(decay) for decay in (b1, b3))  # Half-lives, up to a factor.
        half_life = start + ramp(b3_warmup_steps) * (end - start)
        fast = ema(state.fast, grads, b1)
        nu = ema(state.nu, square(grads), b2)
        slow = ema(state.slow, grads, jnp.exp(-1 / half_life))
        # `adam_direction` divides by 1 − b1^t, so multiply the slow term by that first.
        slow_weight = alpha * ramp(alpha_warmup_steps) * ema_weight(b1, steps)
        combined = jax.tree.map(lambda f, s: f + slow_weight * s, fast, slow)
        direction = adam_direction(combined, nu, b1, b2, eps, steps)
        return direction, ScaleByAdemamixState(steps, fast, slow, nu)

    return in_float32(init, update)


class ScheduleFreeState(NamedTuple):
    """The iterate z, its second moment, and the sum of the average's weights."""

    steps: jax.Array
    top_rate: jax.Array  # The largest learning rate so far.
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
    """Returns schedule-free AdamW (Defazio et al. 2024, arXiv 2405.15682).

    The parameters are y, where the gradient g is taken. With η̂ the largest learning rate so far:

        v ← b2 v + (1 − b2) g²
        z ← z − η (g / (√(v / (1 − b2^t)) + eps) + λ y)
        x ← (1 − c) x + c z,  where c = η̂² / Σ η̂²
        y = b1 x + (1 − b1) z

    Evaluate the average x, which `schedule_free_eval_params` returns.

    Args:
        learning_rate: η, as a number or a schedule.
        b1: The weight of x in y. It must be above 0, since x is recovered from y and z.
        b2: Decay of the second moment v.
        eps: Added to the denominator.
        weight_decay: λ, or a stateless transformation that adds the weight decay to a direction.
    """
    is_number = not hasattr(weight_decay, "update")
    decay: optax.GradientTransformation = (
        optax.add_decayed_weights(weight_decay) if is_number else weight_decay
    )

    def init(params: Params) -> ScheduleFreeState:
        z = jax.tree.map(jnp.copy, params)  # Sharing their buffers would break donation.
        return ScheduleFreeState(
            steps=zero_count(),
            top_rate=as_float(0),
            weight_sum=as_float(0),
            z=z,
            nu=zeros_like(params),
        )

    def update(
        grads: Updates, state: ScheduleFreeState, params: Params | None = None
    ) -> tuple[Updates, ScheduleFreeState]:
        if params is None:
            raise ValueError(
                "schedule_free_adamw needs the parameters: update(grads, state, params)."
            )
        lr = as_float(learning_rate(state.steps) if callable(learning_rate) else learning_rate)
        steps = state.steps + 1
        top_rate = jnp.maximum(state.top_rate, lr)
        weight_sum = state.weight_sum + top_rate**2
        c = top_rate**2 / jnp.where(weight_sum > 0, weight_sum, 1)  # A warm-up starts at 0.

        nu = ema(state.nu, square(grads), b2)
        unbias = 1 / ema_weight(b2, steps)
        direction = jax.tree.map(lambda g, v: g / (jnp.sqrt(v * unbias) + eps), grads, nu)
        direction, _ = decay.update(direction, decay.init(params), params)
        z = jax.tree.map(lambda z, d: (z - lr * d).astype(z.dtype), state.z, direction)
        # The change of y, with x eliminated from the rule.
        y_step_size = lr * (1 - b1 * (1 - c))
        updates = jax.tree.map(
            lambda y, z, d: c * (z - y) - y_step_size * d, params, state.z, direction
        )
        return updates, ScheduleFreeState(steps, top_rate, weight_sum, z, nu)

    return in_float32(init, update)


def schedule_free_eval_params(state: ScheduleFreeState, params: Params, b1: Scalar = 0.9) -> Params:
    """Returns the average x = y + (1 − b1) / b1 · (y − z), from the parameters y.

    Batch-norm statistics that were gathered during training belong to y, and not to x.
    """
    average = jax.tree.map(lambda y, z: y + (1 - b1) / b1 * (y - z), widened(params), state.z)
    return cast_like(average, params)


def cautious(direction: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Returns the cautious form of a transformation (Liang et al. 2024, arXiv 2411.16085).

    For each leaf, with the gradient g and the transformation's direction u:

        mask = [u g > 0]
        u ← u · mask / max(mean(mask), 0.001)

    Args:
        direction: A `scale_by_*` transformation, before the learning rate's minus sign.
    """
    inner = with_named_extra_args(direction)

    def mask(update: jax.Array, grad: jax.Array) -> jax.Array:
        agrees = jnp.real(widened(update) * jnp.conj(widened(grad))) > 0
        fraction = jnp.maximum(agrees.mean(), _SMALLEST_FRACTION)
        return jnp.where(agrees, update, 0) / fraction.astype(update.dtype)

    def update(
        grads: Updates, state: optax.OptState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, optax.OptState]:
        updates, state = inner.update(grads, state, params, **extra)
        return jax.tree.map(mask, updates, grads), state

    return optax.GradientTransformationExtraArgs(direction.init, update)
