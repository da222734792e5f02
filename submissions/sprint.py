"""Sprint, the one that we recommend: a tiled SOAP whose settings follow from the horizon."""

import dataclasses
from typing import Any, Literal, Self

import optax

from .core import Context, ScheduleName, Settings, ShardingName, Submission, setting
from .optim import recipe

_RULE = "If null, it follows from the horizon."


def _share(doc: str) -> float | None:
    return setting(None, f"{doc} {_RULE}", at_least=0, below=1)


def rules(horizon: int) -> dict[str, float]:
    """Returns the values of the settings that follow from the horizon."""
    return recipe.ruled(horizon)._asdict()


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
    weight_decay_mask: Literal["all", "matrices", "by_role"] = "by_role"
    weight_average: Literal["none", "ema", "growing", "window"] = "growing"
    grad_clip: float | None = recipe.GRAD_CLIP
    epsilon: float = setting(recipe.EPSILON, "Added to the denominator.", above=0)
    beta1: float | None = _share("Decay of the momentum.")
    gradient_share: float | None = _share("The newest gradient's weight beside the momentum.")
    beta2: float | None = _share("Decay of the second moment.")
    factor_decay: float | None = _share("Decay of the factors.")
    precondition_frequency: int | None = setting(
        None, f"Steps between turns of the bases. {_RULE}", at_least=1, traced=True
    )
    max_preconditioner_dim: int = setting(
        recipe.TILE_SIZE, "A tile costs at most as much as a square of this side.", at_least=1
    )
    learning_rate_factor: float = setting(1.0, "Multiplies the rate.", at_least=0)
    weight_decay_factor: float = setting(1.0, "Multiplies the weight decay.", at_least=0)
    width_power: float = setting(
        recipe.WIDTH_POWER,
        "A hidden matrix's rate falls with its fan-in, by this power.",
        at_least=0,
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

    def _resolved(self) -> recipe.Ruled:
        """Call it on the result of `for_horizon`, which is what `build` is given."""
        return recipe.Ruled(*(getattr(self, name) for name in recipe.Ruled._fields))


def build(s: SprintSettings, context: Context) -> optax.GradientTransformation:
    options = s.epsilon, s.max_preconditioner_dim, s.width_power
    return context.descend(
        *recipe.direction(s._resolved(), context.roles, *options, context.spread)
    )


SUBMISSION = Submission(SprintSettings, build, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
