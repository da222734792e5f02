"""Sprint, the one that we recommend: a tiled SOAP whose settings follow from the horizon."""

import dataclasses
import math
from typing import Any, Literal, Self

import jax
import optax

from . import optim
from .core import Context, Role, ScheduleName, Settings, Submission, setting

_RULE = "null follows the horizon"
_DECAY: dict[str, Any] = {"at_least": 0, "below": 1}
_DENSE_ROWS = 4096  # A longer table has few gradients in each row, or too many rows to pay for.
_NARROW = 128  # Up to this fan-in, a matrix has the full rate.


def rules(horizon: int) -> dict[str, float]:
    """Each value was tuned on runs of about 700 steps, and is carried to others by a power law."""
    ratio = 700 / max(horizon, 350)
    return {
        "learning_rate": 0.013 * ratio**0.3,
        "weight_decay": 0.3 * ratio ** (1 / 4),
        "beta1": 1 - 0.12 * ratio ** (1 / 6),
        "gradient_share": 0.27 * ratio ** (1 / 6),
        "beta2": 1 - 0.07 * ratio ** (1 / 2),
        "factor_decay": 1 - 0.03 * ratio ** (1 / 2),
        "precondition_frequency": round(10 / ratio ** (1 / 3)),
        "average_span_factor": 0.12 * ratio ** (1 / 3),
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class SprintSettings(Settings):
    learning_rate: float | None = setting(None, f"Peak rate; {_RULE}.", at_least=0)  # type: ignore
    weight_decay: float | None = setting(None, f"Weight decay; {_RULE}.", at_least=0)  # type: ignore
    average_span_factor: float | None = setting(None, f"Its reach; {_RULE}.", above=0)  # type: ignore
    schedule: ScheduleName = "quadratic"
    weight_decay_mask: Literal["all", "matrices"] = "matrices"
    weight_average: Literal["none", "ema", "growing", "window"] = "growing"
    # So low that every gradient is scaled to it: large early ones leave no mark in the moments.
    grad_clip: float | None = 1e-3
    epsilon: float = setting(1e-10, "Added to the denominator.", above=0)
    beta1: float | None = setting(None, f"Of the momentum; {_RULE}.", **_DECAY)
    gradient_share: float | None = setting(None, f"Beside the momentum; {_RULE}.", **_DECAY)
    beta2: float | None = setting(None, f"Of the second moment; {_RULE}.", **_DECAY)
    factor_decay: float | None = setting(None, f"Of the factors; {_RULE}.", **_DECAY)
    precondition_frequency: int | None = setting(
        None, f"Steps between new bases; {_RULE}.", at_least=1, traced=True
    )
    max_preconditioner_dim: int = setting(512, "The side of a tile, were it square.", at_least=1)
    learning_rate_factor: float = setting(1.0, "Multiplies the rate.", at_least=0)
    weight_decay_factor: float = setting(1.0, "Multiplies the weight decay.", at_least=0)
    width_power: float = setting(
        0.25, "A hidden matrix's rate falls with its fan-in, by this power.", at_least=0
    )

    def for_horizon(self, horizon: int) -> Self:
        values: dict[str, Any] = {
            key: rule if getattr(self, key) is None else getattr(self, key)
            for key, rule in rules(horizon).items()
        }
        values["learning_rate"] *= self.learning_rate_factor
        values["weight_decay"] *= self.weight_decay_factor
        return dataclasses.replace(self, **values)


def _fold(role: Role) -> tuple[int, int] | None:
    """Every matrix is preconditioned, but for large tables and the heads that mirror them."""
    if role.kind not in ("head", "depthwise", "embedding"):
        return role.fold
    fold = math.prod(role.shape[:-1]), role.shape[-1]
    return fold if max(fold) <= _DENSE_ROWS else None


def build(s: Any, context: Context) -> optax.GradientTransformation:
    moments = (s.beta1, s.beta2, s.epsilon, s.gradient_share)
    soap = optim.scale_by_tiled_soap(
        *moments,
        factor_decay=s.factor_decay,
        tile_size=s.max_preconditioner_dim,
        basis_interval=s.precondition_frequency,
        spread=context.spread,
    )

    def slowed_if_wide(update: jax.Array, role: Role) -> jax.Array:
        fan_in = role.fold[0] if role.fold else 0
        return update * (_NARROW / fan_in) ** s.width_power if fan_in > _NARROW else update

    folds = jax.tree.map(_fold, context.roles)
    direction = optim.on_matrices(soap, optim.scale_by_qhadam(*moments), folds)
    by_width = optax.stateless(lambda u, _: jax.tree.map(slowed_if_wide, u, context.roles))
    return context.descend(direction, by_width)


SUBMISSION = Submission(SprintSettings, build)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
