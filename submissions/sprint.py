"""Sprint, the one that we recommend: a tiled SOAP whose settings follow from the horizon."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple, Self

import jax
import optax

from . import optim
from .core import Context, Role, ScheduleName, Settings, ShardingName, Submission, setting

_RULE = "If null, it follows from the horizon."
_DENSE_ROWS = 4096  # A longer table has few gradients in each row, or too many rows to pay for.
_NARROW = 128  # Up to this fan-in, a matrix has the full rate.


def _share(doc: str) -> float | None:
    return setting(None, f"{doc} {_RULE}", at_least=0, below=1)


class _Resolved(NamedTuple):
    """The settings that have a rule, once each has a value."""

    learning_rate: float
    weight_decay: float
    beta1: float
    gradient_share: float
    beta2: float
    factor_decay: float
    precondition_frequency: int
    average_span_factor: float


def rules(horizon: int) -> dict[str, float]:
    """Each value was tuned on runs of about 700 steps, and is carried to others by a power law."""
    ratio = 700 / max(horizon, 350)
    return _Resolved(
        learning_rate=0.013 * ratio**0.3,
        weight_decay=0.3 * ratio ** (1 / 4),
        beta1=1 - 0.12 * ratio ** (1 / 6),
        gradient_share=0.27 * ratio ** (1 / 6),
        beta2=1 - 0.07 * ratio ** (1 / 2),
        factor_decay=1 - 0.03 * ratio ** (1 / 2),
        precondition_frequency=round(10 / ratio ** (1 / 2)),
        average_span_factor=0.12 * ratio ** (1 / 3),
    )._asdict()


@dataclasses.dataclass(frozen=True, kw_only=True)
class SprintSettings(Settings):
    # These three may be null here, unlike in the base class. `for_horizon` fills them in.
    learning_rate: float | None = setting(None, f"The peak learning rate. {_RULE}", at_least=0)  # type: ignore[assignment]
    weight_decay: float | None = setting(None, f"Weight decay. {_RULE}", at_least=0)  # type: ignore[assignment]
    average_span_factor: float | None = setting(  # type: ignore[assignment]
        None, f"The share of the steps so far that the average spans. {_RULE}", above=0
    )
    sharding: ShardingName = "optimizer_state"
    schedule: ScheduleName = "quadratic"
    weight_decay_mask: Literal["all", "matrices"] = "matrices"
    weight_average: Literal["none", "ema", "growing", "window"] = "growing"
    # So low that every gradient is scaled to it: large early ones leave no mark in the moments.
    grad_clip: float | None = 1e-3
    epsilon: float = setting(1e-10, "Added to the denominator.", above=0)
    beta1: float | None = _share("Decay of the momentum.")
    gradient_share: float | None = _share("The newest gradient's weight beside the momentum.")
    beta2: float | None = _share("Decay of the second moment.")
    factor_decay: float | None = _share("Decay of the factors.")
    precondition_frequency: int | None = setting(
        None, f"Steps between turns of the bases. {_RULE}", at_least=1, traced=True
    )
    max_preconditioner_dim: int = setting(
        512, "A tile costs at most as much as a square of this side.", at_least=1
    )
    learning_rate_factor: float = setting(1.0, "Multiplies the rate.", at_least=0)
    weight_decay_factor: float = setting(1.0, "Multiplies the weight decay.", at_least=0)
    width_power: float = setting(
        0.25, "A hidden matrix's rate falls with its fan-in, by this power.", at_least=0
    )

    def for_horizon(self, horizon: int) -> Self:
        unset: dict[str, Any] = {
            k: v for k, v in rules(horizon).items() if getattr(self, k) is None
        }
        filled = dataclasses.replace(self, **unset)
        values = filled._resolved()
        return dataclasses.replace(
            filled,
            learning_rate=values.learning_rate * self.learning_rate_factor,
            weight_decay=values.weight_decay * self.weight_decay_factor,
        )

    def _resolved(self) -> _Resolved:
        """Call it on the result of `for_horizon`, which is what `build` is given."""
        return _Resolved(*(getattr(self, name) for name in _Resolved._fields))


def _fold(role: Role) -> tuple[int, int] | None:
    """Every matrix is preconditioned, but for large tables and the heads that mirror them."""
    if role.kind not in ("head", "depthwise", "embedding"):
        return role.fold
    fold = math.prod(role.shape[:-1]), role.shape[-1]
    return fold if max(fold) <= _DENSE_ROWS else None


def build(s: SprintSettings, context: Context) -> optax.GradientTransformation:
    values = s._resolved()
    moments = (values.beta1, values.beta2, s.epsilon, values.gradient_share)
    soap = optim.scale_by_tiled_soap(
        *moments,
        factor_decay=values.factor_decay,
        tile_size=s.max_preconditioner_dim,
        basis_interval=values.precondition_frequency,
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
