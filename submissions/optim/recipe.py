"""Sprint: its numbers, and the one chain that the submission and `optim.sprint` both run."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from . import pacing
from .adam import scale_by_qhadam
from .chains import clip
from .matrices import on_matrices
from .role import Role, Roles
from .soap import scale_by_tiled_soap
from .spread import Spread
from .trees import Scalar

_SHORTEST = 500  # A shorter horizon has the settings of this one.
_SHORTEST_DECAY = 900  # In steps, about.
_DENSE_ROWS = 4096  # A longer table has few gradients in each row, or too many rows to pay for.


class Recipe(NamedTuple):
    """Sprint's numbers, under the names of the submission's keys."""

    learning_rate: float
    weight_decay: float
    beta1: float
    gradient_share: float
    beta2: float
    factor_decay: float
    precondition_frequency: int
    average_span_factor: float
    warmup_factor: float
    decay_steps_factor: float
    adaptive_rate: bool
    adaptive_decay: bool
    grad_clip: float | None = 1e-3  # So low that large early gradients leave no mark.
    epsilon: float = 1e-10
    max_preconditioner_dim: int = 512
    width_power: float = 0.25


def for_horizon(
    horizon: int, learning_rate_factor: float = 1, weight_decay_factor: float = 1, **given: Any
) -> Recipe:
    """Each rule was tuned on runs of about 700 steps, and is carried to others by a power law.

    A number that is given replaces its own rule and no other. The factors multiply the result.
    """
    longer = max(horizon, _SHORTEST)
    ratio = 700 / longer
    rules = {
        "learning_rate": 0.022 * ratio**0.38,
        "weight_decay": 0.6 * ratio ** (1 / 6),
        "beta1": 1 - 0.12 * ratio ** (1 / 4),
        "gradient_share": 0.2 * ratio ** (1 / 6),
        "beta2": 1 - 0.07 * ratio ** (1 / 2),
        "factor_decay": 1 - 0.03 * ratio ** (1 / 2),
        "precondition_frequency": round(10 / ratio ** (1 / 2)),
        "average_span_factor": 0.1 * ratio ** (1 / 3),
        "warmup_factor": min(0.05 * ratio ** (1 / 4) * longer / horizon, 0.2),
        "decay_steps_factor": max(_SHORTEST_DECAY / horizon, 1.0),
        "adaptive_rate": True,
        "adaptive_decay": True,
    }
    values = given | {key: rule for key, rule in rules.items() if given.get(key) is None}
    values["learning_rate"] *= learning_rate_factor
    values["weight_decay"] *= weight_decay_factor
    return Recipe(**values)


def links(
    r: Recipe,
    roles: Roles,
    rate: Scalar,
    horizon: Scalar,
    decay: optax.GradientTransformation,
    spread: Spread,
) -> dict[str, optax.GradientTransformation]:
    """Returns one step's links in their order, for `named_chain`. The average follows them.

    Args:
        r: The numbers.
        roles: Those of the parameters.
        rate: The schedule's rate at this step.
        horizon: The number of steps that the schedule spans.
        decay: Adds the plain weight decay.
        spread: Shares the work on the tiles among devices.
    """
    moments = r.beta1, r.beta2, r.epsilon, r.gradient_share
    soap = scale_by_tiled_soap(
        *moments,
        factor_decay=r.factor_decay,
        tile_size=r.max_preconditioner_dim,
        basis_interval=r.precondition_frequency,
        spread=spread,
    )
    limit = math.inf if r.grad_clip is None else r.grad_clip
    # A short run may need a high rate for its weights to grow in time. A long one does not.
    highest = 1 + jnp.sqrt(700 / jnp.maximum(horizon, 700))
    chain = {
        "weigh": pacing.scale_by_typical_norm(limit),
        "direction": on_matrices(soap, scale_by_qhadam(*moments), jax.tree.map(_tiled, roles)),
        "width": pacing.scale_by_fan_in(roles, r.width_power),
        "size": pacing.scale_by_weight_size(roles),
        "decay": pacing.cautious_decay(decay, rate / jnp.maximum(r.learning_rate, 1e-30)),
        "rate": pacing.scale_by_paced_rate(rate, highest),
    }
    if not r.adaptive_rate:
        chain |= {"weigh": clip(limit), "size": optax.identity(), "rate": optax.scale(-rate)}
    return chain if r.adaptive_decay else chain | {"decay": decay}


def _tiled(role: Role) -> Role | None:
    """Every matrix is preconditioned, but for large tables and the heads that mirror them."""
    as_hidden = dataclasses.replace(role, kind="hidden") if role.is_matrix else role
    return as_hidden if role.fold or max(as_hidden.fold or [math.inf]) <= _DENSE_ROWS else None
