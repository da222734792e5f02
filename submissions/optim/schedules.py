"""Learning-rate schedules: a linear warm-up from zero, then a decay to a final value.

Unlike optax's, these take traced arguments, so one compiled step serves every setting of them.
A decay of no steps never starts: the learning rate stays at its peak.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from .trees import Scalar

Schedule = Callable[[Scalar], jax.Array]


def _cosine(progress: jax.Array) -> jax.Array:
    return 0.5 * (1 + jnp.cos(jnp.pi * progress))


def _linear(progress: jax.Array) -> jax.Array:
    return 1 - progress


def _quadratic(progress: jax.Array) -> jax.Array:
    return (1 - progress) ** 2


def _schedule(
    curve: Callable[[jax.Array], jax.Array],
    peak: Scalar,
    end: Scalar,
    warmup_steps: Scalar,
    decay_start: Scalar,
    decay_steps: Scalar,
) -> Schedule:
    def schedule(step: Scalar) -> jax.Array:
        now = jnp.asarray(step, jnp.float32)
        progress = jnp.clip((now - decay_start) / jnp.maximum(decay_steps, 1), 0, 1)
        decayed = end + (peak - end) * curve(jnp.where(decay_steps > 0, progress, 0))
        return jnp.where(now < warmup_steps, peak * now / jnp.maximum(warmup_steps, 1), decayed)

    return schedule


def warmup_constant(peak: Scalar, warmup_steps: Scalar) -> Schedule:
    """Warms up, then stays at `peak`."""
    return _schedule(_linear, peak, peak, warmup_steps, warmup_steps, 0)


def warmup_cosine(
    peak: Scalar, warmup_steps: Scalar, decay_steps: Scalar, end_factor: Scalar = 0.0
) -> Schedule:
    """Warms up, then follows half a cosine to `end_factor * peak` over `decay_steps` more steps."""
    return gpt3_schedule(warmup_steps, decay_steps, peak, end_factor * peak)


def warmup_quadratic(
    peak: Scalar, warmup_steps: Scalar, decay_steps: Scalar, end_factor: Scalar = 0.0
) -> Schedule:
    """Warms up, then falls as the square of the fraction of `decay_steps` that is left."""
    return _schedule(_quadratic, peak, end_factor * peak, warmup_steps, warmup_steps, decay_steps)


def warmup_inverse(
    peak: Scalar, warmup_steps: Scalar, decay_steps: Scalar, end_factor: Scalar = 0.0
) -> Schedule:
    """Warms up, then falls as 1 / (1 + 7x), where x is the fraction of `decay_steps` that is over.

    From x = 1 on it falls as 1 / (8 √x), towards `end_factor * peak`, so it never stops training.
    """

    def schedule(step: Scalar) -> jax.Array:
        since_warmup = jnp.maximum(jnp.asarray(step, jnp.float32) - warmup_steps, 0)
        x = since_warmup / jnp.maximum(decay_steps, 1)
        decay = 1 / jnp.where(x < 1, 1 + 7 * x, 8 * jnp.sqrt(x))
        return warmup_constant(peak, warmup_steps)(step) * (end_factor + (1 - end_factor) * decay)

    return schedule


def warmup_stable_decay(
    peak: Scalar,
    warmup_steps: Scalar,
    stable_steps: Scalar,
    decay_steps: Scalar,
    end_factor: Scalar = 0.0,
) -> Schedule:
    """Warms up, holds `peak`, then falls linearly (Hägele et al. 2024, arXiv 2405.18392)."""
    start = warmup_steps + stable_steps
    return _schedule(_linear, peak, end_factor * peak, warmup_steps, start, decay_steps)


def gpt3_schedule(
    warmup_steps: Scalar, decay_steps: Scalar, peak_rate: Scalar, end_rate: Scalar
) -> Schedule:
    """Warms up to `peak_rate`, then follows a cosine to `end_rate` (arXiv 2005.14165)."""
    return _schedule(_cosine, peak_rate, end_rate, warmup_steps, warmup_steps, decay_steps)
