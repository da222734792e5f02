"""Sprint's rules and its direction, which the submission and `optim.sprint` share."""

from typing import NamedTuple

import jax
import optax

from .adam import scale_by_qhadam
from .matrices import on_matrices
from .role import Fold, Role, Roles
from .soap import scale_by_tiled_soap
from .spread import UNSPREAD, Spread
from .trees import Scalar

# So low that every gradient is scaled to it: large early ones leave no mark in the moments.
GRAD_CLIP = 1e-3
EPSILON = 1e-10
TILE_SIZE = 512
WIDTH_POWER = 0.25

_DENSE_ROWS = 4096  # A longer table has few gradients in each row, or too many rows to pay for.
_NARROW = 128  # Up to this fan-in, a matrix has the full rate.


class Ruled(NamedTuple):
    """The settings that follow from the horizon."""

    learning_rate: float
    weight_decay: float
    beta1: float
    gradient_share: float
    beta2: float
    factor_decay: float
    precondition_frequency: int
    average_span_factor: float


def ruled(horizon: int) -> Ruled:
    """Each value was tuned on runs of about 700 steps, and is carried to others by a power law."""
    ratio = 700 / max(horizon, 350)
    return Ruled(
        learning_rate=0.013 * ratio**0.3,
        weight_decay=0.3 * ratio ** (1 / 4),
        beta1=1 - 0.12 * ratio ** (1 / 6),
        gradient_share=0.27 * ratio ** (1 / 6),
        beta2=1 - 0.07 * ratio ** (1 / 2),
        factor_decay=1 - 0.03 * ratio ** (1 / 2),
        precondition_frequency=round(10 / ratio ** (1 / 2)),
        average_span_factor=0.12 * ratio ** (1 / 3),
    )


def _fold(role: Role) -> tuple[int, int] | None:
    """Every matrix is preconditioned, but for large tables and the heads that mirror them."""
    if role.fold or not role.is_matrix:
        return role.fold
    fold = Fold.of(role.shape, role.axes)
    return fold if max(fold) <= _DENSE_ROWS else None


def direction(
    values: Ruled,
    roles: Roles,
    epsilon: Scalar,
    tile_size: int,
    width_power: Scalar,
    spread: Spread = UNSPREAD,
) -> tuple[optax.GradientTransformation, ...]:
    """Returns the links of the chain that come before the weight decay and the rate."""
    moments = (values.beta1, values.beta2, epsilon, values.gradient_share)
    soap = scale_by_tiled_soap(
        *moments,
        factor_decay=values.factor_decay,
        tile_size=tile_size,
        basis_interval=values.precondition_frequency,
        spread=spread,
    )

    def slowed_if_wide(update: jax.Array, role: Role) -> jax.Array:
        fan_in = role.fold[0] if role.fold else 0
        return update * (_NARROW / fan_in) ** width_power if fan_in > _NARROW else update

    return (
        on_matrices(soap, scale_by_qhadam(*moments), jax.tree.map(_fold, roles)),
        optax.stateless(lambda updates, _: jax.tree.map(slowed_if_wide, updates, roles)),
    )
