"""Sprint, the one that we recommend: a tiled SOAP that sets its own rate and weight decay."""

import dataclasses
import math
from typing import Any, Literal, Self

import optax

from .core import Context, ScheduleName, Settings, ShardingName, Submission, setting
from .optim import recipe

_RULE = "If null, it follows from the horizon."
_PHASE_RULE = "If null, it follows from the horizon under the inverse schedule, and else is"


def _share(doc: str) -> float | None:
    return setting(None, f"{doc} {_RULE}", at_least=0, below=1)


def rules(horizon: int) -> dict[str, float]:
    """Returns the values of the settings that follow from the horizon."""
    return recipe.ruled(horizon)._asdict()


@dataclasses.dataclass(frozen=True, kw_only=True)
class SprintSettings(Settings):
    # Five keys may be null here, unlike in the base class. `for_horizon` fills them in.
    learning_rate: float | None = setting(None, f"The peak learning rate. {_RULE}", at_least=0)  # type: ignore[assignment]
    weight_decay: float | None = setting(None, f"Weight decay. {_RULE}", at_least=0)  # type: ignore[assignment]
    average_span_factor: float | None = setting(  # type: ignore[assignment]
        None, f"The share of the steps so far that the average spans. {_RULE}", above=0
    )
    sharding: ShardingName = "optimizer_state"
    schedule: ScheduleName = "inverse"
    warmup_factor: float | None = setting(  # type: ignore[assignment]
        None, f"The warm-up's length, as a share of the horizon. {_PHASE_RULE} 0.02.", at_least=0
    )
    decay_steps_factor: float | None = setting(  # type: ignore[assignment]
        None, f"The decay's share of the steps after the warm-up. {_PHASE_RULE} 1.", above=0
    )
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
    adaptive_rate: bool | None = setting(
        None,
        "Let the loss, the gradient's norm and each matrix's size scale the rate. If null, it is "
        "on unless learning_rate is given.",
    )
    adaptive_decay: bool | None = setting(
        None,
        "Let the weight decay fall with the rate, and spare weights that the update enlarges. If "
        "null, it is on unless weight_decay is given.",
    )
    learning_rate_factor: float = setting(1.0, "Multiplies the rate.", at_least=0)
    weight_decay_factor: float = setting(1.0, "Multiplies the weight decay.", at_least=0)
    width_power: float = setting(
        recipe.WIDTH_POWER,
        "A hidden matrix's rate falls with its fan-in, by this power.",
        at_least=0,
    )

    def for_horizon(self, horizon: int) -> Self:
        phases = {name: getattr(Settings, name) for name in recipe.phases(horizon)}
        defaults = {
            **rules(horizon),
            **(recipe.phases(horizon) if self.schedule == "inverse" else phases),
            "adaptive_rate": self.learning_rate is None,
            "adaptive_decay": self.weight_decay is None,
        }
        unset: dict[str, Any] = {k: v for k, v in defaults.items() if getattr(self, k) is None}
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


def _recipe(s: SprintSettings, context: Context) -> recipe.Recipe:
    return recipe.Recipe(
        values=s._resolved(),
        roles=context.roles,
        horizon=context.horizon,
        grad_clip=math.inf if s.grad_clip is None else s.grad_clip,
        epsilon=s.epsilon,
        tile_size=s.max_preconditioner_dim,
        width_power=s.width_power,
        adaptive_rate=bool(s.adaptive_rate),
        adaptive_decay=bool(s.adaptive_decay),
        spread=context.spread,
    )


def build(s: SprintSettings, context: Context) -> optax.GradientTransformation:
    now = context.learning_rate, context.loss, context.grad_norm
    return _recipe(s, context).step(context.add_weight_decay(), *now)


SUBMISSION = Submission(SprintSettings, build, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
