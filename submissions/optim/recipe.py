"""Sprint: its numbers, and the one chain that the submission and `optim.sprint` both run."""

import dataclasses
import math
import statistics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from . import pacing
from .adam import scale_by_qhadam
from .chains import clip, sparing_frozen
from .matrices import on_matrices
from .padding import SCALARS
from .role import Role, Roles
from .spread import Spread
from .tiled_soap import scale_by_tiled_soap
from .tiles import tile_for
from .trees import Scalar

_SHORTEST = 500  # A shorter horizon has the settings of this one.
_SHORTEST_TUNING = 50  # The same for fine-tuning, whose runs are shorter.
_SHORTEST_DECAY = 900  # In steps, about.
_NARROWEST, _WIDEST = 96, 512  # Sides of tiles. Narrower ones cost steps, and save no more time.
_SIDE_PER_USE = 0.6  # Six products then cost about as much as the model's whole pass.
_TURN_COST = 32  # A turn takes as long as so many multiply-adds a weight, times the tiles' side.
_CHEAPEST = 1e7  # Any forward pass takes as long as so many multiply-adds.
_STALEST = 3  # Times the horizon's interval, which makes one turn within the factors' memory.
_FLATTEST = 0.3  # From this share of the peak rate down, flat directions have their full favour.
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
    max_preconditioner_dim: int
    warmup_factor: float
    decay_steps_factor: float
    fine_tuning_reach: float
    adaptive_rate: bool
    adaptive_decay: bool
    grad_clip: float | None = 1e-3  # So low that large early gradients leave no mark.
    epsilon: float = 1e-10
    max_state_factor: float | None = None
    width_power: float | None = None
    whitened_factors: bool = True
    flat_power: float = 0.2
    pace_power: float = 0.75
    decay_power: float = 2.0
    epochs: float | None = None
    fine_tuning: bool | None = None


def for_horizon(
    horizon: Any, learning_rate_factor: Scalar = 1, weight_decay_factor: Scalar = 1, **given: Any
) -> Recipe:
    """Each rule was tuned on runs of 500 to 6,000 steps, and is carried on by a power law.

    A number that is given replaces its own rule and no other. The factors multiply the result.
    """
    most: Any = jnp.maximum if isinstance(horizon, jax.Array) else max
    longer = most(horizon, _SHORTEST)
    ratio = 700 / longer
    rules = {
        "learning_rate": 0.031 * ratio**0.3,
        "weight_decay": ratio ** (1 / 4),
        "beta1": 1 - 0.12 * ratio ** (1 / 4),
        "gradient_share": 0.2 * ratio ** (1 / 6),
        "beta2": 1 - 0.15 * ratio ** (2 / 3),
        "factor_decay": 1 - 0.06 * ratio ** (2 / 3),
        "precondition_frequency": round(5 / ratio ** (2 / 3)),
        "max_preconditioner_dim": _WIDEST,
        "average_span_factor": 0.1 * ratio ** (1 / 3),
        "warmup_factor": -most(-0.04 * ratio ** (1 / 4) * longer / horizon, -0.2),
        "decay_steps_factor": most(_SHORTEST_DECAY / horizon, 1.0),
        "fine_tuning_reach": 0.75 / most(horizon, _SHORTEST_TUNING) ** (1 / 2),
        "adaptive_rate": True,
        "adaptive_decay": True,
    }
    values = given | {key: rule for key, rule in rules.items() if given.get(key) is None}
    values["learning_rate"] *= learning_rate_factor
    values["fine_tuning_reach"] *= learning_rate_factor
    values["weight_decay"] *= weight_decay_factor
    return Recipe(**values)


def for_cost(
    horizon: int, roles: Roles, multiply_adds: float, side: int | None = None
) -> dict[str, int]:
    """Returns the tiles' side and the interval that suit a forward pass of so many multiply-adds.

    As far as the bounds allow, the tiles' products then cost as much as the forward and the
    backward pass, and the turns as much as the backward one.
    """
    tiled = [r for r in jax.tree.leaves(jax.tree.map(_tiled, roles)) if r.fold and all(r.fold)]
    shapes = [r.fold for r in tiled for _ in range(math.prod(r.shape) // math.prod(r.fold))]
    uses = max(multiply_adds, _CHEAPEST) / max(sum(map(math.prod, shapes)), 1)
    widest = side or _WIDEST
    side = side or round(min(max(_SIDE_PER_USE * uses, _NARROWEST), _WIDEST))
    tile, unlimited = (tile_for(shapes, x) if shapes else (0, 0) for x in (side, widest))
    side = widest if tile == unlimited else side  # What was compiled before the batch then serves.
    affordable = _TURN_COST * statistics.mean(tile) / (2 * uses)
    fresh = for_horizon(horizon).precondition_frequency
    interval = min(max(round(affordable), fresh), _STALEST * fresh)
    return {"max_preconditioner_dim": side, "precondition_frequency": interval}


def links(
    r: Recipe,
    roles: Roles,
    rate: Scalar,
    horizon: Scalar,
    decay: optax.GradientTransformation,
    spread: Spread,
    by_loss: bool = False,
    grad_norm: jax.Array | None = None,
) -> dict[str, optax.GradientTransformation]:
    """Returns one step's links in their order, for `named_chain`. The average follows them.

    Args:
        r: The numbers.
        roles: Those of the parameters.
        rate: The schedule's rate at this step.
        horizon: The number of steps that the schedule spans.
        decay: Adds the plain weight decay.
        spread: Shares the work on the tiles among devices.
        by_loss: See `scale_by_paced_rate`.
        grad_norm: This step's, if the caller has it.
    """
    share, short = rate / jnp.maximum(r.learning_rate, 1e-30), 700 / jnp.maximum(horizon, 700)
    cooled = jnp.log(jnp.clip(share, _FLATTEST, 1)) / math.log(_FLATTEST)
    moments = r.beta1, r.beta2, r.epsilon, r.gradient_share
    soap = scale_by_tiled_soap(
        *moments,
        factor_decay=r.factor_decay,
        tile_size=r.max_preconditioner_dim,
        basis_interval=r.precondition_frequency,
        whitened_factors=r.whitened_factors,
        flat_power=r.flat_power * cooled,
        spread=spread,
        room=_room(roles, r.max_state_factor),
    )
    limit = math.inf if r.grad_clip is None else r.grad_clip
    # A short run may need a high rate for its weights to grow in time. A long one has a low peak.
    bounds = 0.2 if by_loss else jnp.minimum(0.2 / short**0.2, 2 / 3), 1 + jnp.sqrt(short)
    pace = rate, roles, bounds, share * r.fine_tuning_reach, r.fine_tuning
    chain = {
        "weigh": pacing.scale_by_typical_norm(limit, grad_norm),
        "direction": on_matrices(soap, scale_by_qhadam(*moments), jax.tree.map(_tiled, roles)),
        "width": pacing.scale_by_shape(roles, r.width_power),
        "size": pacing.scale_by_weight_size(roles, spread),
        "decay": sparing_frozen(pacing.cautious_decay(decay, decay_share(r, rate)), roles),
        "rate": pacing.scale_by_paced_rate(
            *pace, power=r.pace_power, by_loss=by_loss, known_norm=grad_norm, spread=spread
        ),
    }
    if not r.adaptive_rate:
        chain |= {"weigh": clip(limit), "size": optax.identity(), "rate": optax.scale(-rate)}
    return chain if r.adaptive_decay else chain | {"decay": sparing_frozen(decay, roles)}


def decay_share(r: Recipe, rate: Scalar) -> jax.Array:
    """The adaptive decay falls with the rate, and is stronger the more often the data repeats."""
    repeated = 1 if r.epochs is None else jnp.maximum(r.epochs, 1) ** (1 / 4)
    return repeated * (rate / jnp.maximum(r.learning_rate, 1e-30)) ** r.decay_power


def _room(roles: Roles, factor: float | None) -> float:
    """The numbers that the tiles may take, beside the average and the other leaves' moments."""
    sizes = [(math.prod(role.shape), _tiled(role)) for role in jax.tree.leaves(roles)]
    taken = sum(size if is_tiled else 3 * size for size, is_tiled in sizes) + SCALARS
    return math.inf if factor is None else factor * sum(size for size, _ in sizes) - taken


def _tiled(role: Role) -> Role | None:
    """Every matrix is preconditioned, but for large tables and the heads that mirror them."""
    as_hidden = dataclasses.replace(role, kind="hidden") if role.is_matrix else role
    return as_hidden if role.fold or max(as_hidden.fold or [math.inf]) <= _DENSE_ROWS else None
