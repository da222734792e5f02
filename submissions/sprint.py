"""Sprint, the one that we recommend. `optim/recipe.py` has its rules and its chain."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import optax

from .core import Context, ScheduleName, Settings, ShardingName, Submission, setting
from .core.settings import AverageName, DecayMask
from .optim import recipe
from .optim.chains import named_chain
from .optim.recipe import Recipe
from .optim.role import Roles

_DEFAULTS = Recipe._field_defaults
_OTHER_SCHEDULES = "Under any schedule but inverse, null is"
_REPEATED = "If it is null and accuracy is the metric,"
_MANY_EPOCHS = 16  # From here on, a run gets the next two in full.
_SMOOTHING, _NORM_BATCH = 0.2, 128  # ResNet's target was reached with these.


def _ruled(doc: str, **limits: Any) -> Any:
    """A key that may be null, even where the base class's may not. `for_horizon` fills it in."""
    return setting(None, f"{doc} If null, it follows from the horizon.", **limits)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SprintSettings(Settings):
    sharding: ShardingName = "optimizer_state"
    schedule: ScheduleName = "inverse"
    weight_decay_mask: DecayMask = "by_role"
    weight_average: AverageName = "growing"
    echo_limit: int = 4
    grad_clip: float | None = _DEFAULTS["grad_clip"]
    learning_rate: float | None = _ruled("The peak learning rate.", at_least=0)  # type: ignore[assignment]
    weight_decay: float | None = _ruled("The weight decay.", at_least=0)  # type: ignore[assignment]
    average_span_factor: float | None = _ruled(  # type: ignore[assignment]
        "The share of the steps so far that the average spans.", above=0
    )
    warmup_factor: float | None = _ruled(  # type: ignore[assignment]
        f"The warm-up's share of the horizon. {_OTHER_SCHEDULES} 0.02.", at_least=0
    )
    decay_steps_factor: float | None = _ruled(  # type: ignore[assignment]
        f"The decay's share of the steps after the warm-up. {_OTHER_SCHEDULES} 1.", above=0
    )
    beta1: float | None = _ruled("Decay of the momentum.", at_least=0, below=1, search=True)
    gradient_share: float | None = _ruled(
        "The newest gradient's weight beside the momentum.", at_least=0, below=1
    )
    beta2: float | None = _ruled("Decay of the second moment.", at_least=0, below=1, search=True)
    factor_decay: float | None = _ruled("Decay of the factors.", at_least=0, below=1)
    precondition_frequency: int | None = setting(
        None,
        "Steps between turns of the bases. If null, it follows from the horizon and from what the "
        "model's pass costs.",
        at_least=1,
        traced=True,
    )
    epsilon: float = setting(_DEFAULTS["epsilon"], "Added to the denominator.", above=0)
    max_preconditioner_dim: int | None = setting(
        None,
        "A tile costs at most as much as a square of this side. If null, it follows from what the "
        "model's pass costs.",
        at_least=1,
    )
    max_state_factor: float | None = setting(
        None,
        "Tiles are made small enough for a state of at most so many times the weights.",
        at_least=7,
        traced=False,
    )
    width_power: float | None = setting(
        None,
        "A hidden matrix's rate falls with its fan-in, by this power. If null, each matrix's step "
        "has the spectral norm that suits its shape.",
        at_least=0,
    )
    whitened_factors: bool = setting(
        _DEFAULTS["whitened_factors"],
        "Let each factor see the gradient whitened on its other side.",
    )
    flat_power: float = setting(
        _DEFAULTS["flat_power"],
        "How far steps shift to flat directions as the rate falls.",
        at_least=0,
    )
    pace_power: float = setting(
        _DEFAULTS["pace_power"], "How closely the adaptive rate follows the run.", at_least=0
    )
    decay_power: float = setting(
        _DEFAULTS["decay_power"], "The adaptive decay falls as this power of the rate.", above=0
    )
    epochs: float | None = setting(
        None,
        "Passes over the training data within the horizon. If null, the first batch shows them.",
        at_least=0,
    )
    label_smoothing: float | None = setting(  # type: ignore[assignment]
        None,
        f"The label smoothing. {_REPEATED} it grows with the epochs, and is else 0.",
        at_least=0,
        at_most=1,
    )
    norm_batch_size: int | None = setting(  # type: ignore[assignment]
        None,
        f"The most examples that batch norm sees at once, or 0 for all. {_REPEATED} it is "
        f"{_NORM_BATCH} from {_MANY_EPOCHS} epochs on, and is else 0.",
        at_least=0,
    )
    adaptive_rate: bool | None = setting(
        True, "Let the gradients and each matrix's size scale the rate."
    )
    adaptive_decay: bool | None = setting(
        True, "Let the weight decay fall with the rate, and spare weights that the update enlarges."
    )
    fine_tuning: bool | None = setting(
        None, "Whether the first weights are trained ones. If null, they show it themselves."
    )
    fine_tuning_reach: float | None = _ruled(
        "In fine-tuning, how far a step may go along its gradient.", above=0
    )
    paced_by_loss: bool = setting(
        False, "The rate's rule in the release `1cd11bc`, under which its checkpoints go on."
    )
    learning_rate_factor: float = setting(1.0, "Multiplies the rate.", at_least=0)
    weight_decay_factor: float = setting(1.0, "Multiplies the weight decay.", at_least=0)

    def numbers(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Recipe._fields}

    def for_horizon(self, horizon: int) -> Self:
        """The factors go into the rate and the decay and become 1, so they apply only once."""
        given = self.numbers()
        for name in ("warmup_factor", "decay_steps_factor"):
            if given[name] is None and self.schedule != "inverse":
                given[name] = getattr(Settings, name)
        factors = self.learning_rate_factor, self.weight_decay_factor
        values = recipe.for_horizon(horizon, *factors, **given)._asdict()
        return dataclasses.replace(
            self, **values, learning_rate_factor=1.0, weight_decay_factor=1.0
        )

    def keys_by_cost(
        self, horizon: int, roles: Roles, multiply_adds: Callable[[], float]
    ) -> dict[str, Any]:
        rule = functools.partial(recipe.for_cost, horizon, roles, side=self.max_preconditioner_dim)
        rules = rule(0)
        if rules != rule(math.inf):  # Else the model is so small that it need not be traced.
            rules = rule(multiply_adds())
        return {name: value for name, value in rules.items() if getattr(self, name) is None}

    def for_start(self, is_trained: Callable[[], bool]) -> Self:
        """Once this is known, a run from random weights saves a pass over them in each step."""
        is_open = self.fine_tuning is None and self.adaptive_rate
        return dataclasses.replace(self, fine_tuning=is_trained()) if is_open else self

    def for_data(self, epochs: float, by_accuracy: bool) -> Self:
        """Smoothing and noisy statistics raise the loss, so they serve accuracy alone."""
        epochs = float(f"{epochs:.3g}") if self.epochs is None else self.epochs
        share = min(math.log(max(epochs, 1), _MANY_EPOCHS), 1) * by_accuracy
        rules: dict[str, Any] = {
            "epochs": epochs,
            "label_smoothing": round(_SMOOTHING * share, 2),
            "norm_batch_size": _NORM_BATCH * (share == 1),
        }
        return dataclasses.replace(
            self, **{k: x for k, x in rules.items() if vars(self)[k] is None}
        )


def links(s: SprintSettings, context: Context) -> dict[str, optax.GradientTransformation]:
    """To ablate a part, replace its entry before chaining them."""
    now = context.roles, context.learning_rate, context.horizon
    decay = context.add_weight_decay()
    rest = context.spread, s.paced_by_loss, context.grad_norm
    return recipe.links(Recipe(**s.numbers()), *now, decay, *rest)


def build(s: SprintSettings, context: Context) -> optax.GradientTransformation:
    return named_chain(links(s, context))


SUBMISSION = Submission(SprintSettings, build, traced=True, finite_updates=True, clips=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
