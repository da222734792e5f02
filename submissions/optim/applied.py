"""The state in which sprint reports the learning rate that it applied, for the step to log.

It stands apart from sprint's rules, so that other algorithms do not depend on those.
"""

from typing import NamedTuple

import jax
import optax

from .trees import Scalar, nodes_of


class PacedRateState(NamedTuple):
    weight: jax.Array  # The running means of 1, of the stake, of the gradient's norm, and of g·u.
    stake: jax.Array
    norm: jax.Array
    slope: jax.Array
    is_fine_tuning: jax.Array  # 1 or 0, and so is the next.
    has_new_head: jax.Array
    rate: jax.Array  # What the last update applied.


def applied_rate(state: optax.OptState, scheduled: Scalar) -> Scalar:
    """Returns the rate of the last update, which is the scheduled one unless a link paced it."""
    return next((node.rate for node in nodes_of(PacedRateState, state)), scheduled)
