"""Sprint, the algorithm that we recommend. `optim/sprint.py` has its update rule and constants."""

import dataclasses
from typing import Any, Self

import optax

from .core import Context, RunInfo, ScheduleName, Settings, ShardingName, Submission, setting
from .core.settings import AverageName
from .optim.chains import DecayMask
from .optim.fine_tuning import is_pretrained, log_fine_tuning, with_fine_tuning
from .optim.sprint import (
    BLOCK_SIZE,
    CONSTANTS,
    GRAD_CLIP,
    Constants,
    Hyperparameters,
    hyperparameters_for,
    transformations,
)
from .optim.transforms import named_chain


def _by_rule(doc: str, **limits: Any) -> Any:
    """Declares a hyperparameter that may be null, in which case `resolve` fills it in."""
    return setting(None, f"{doc} If null, sprint's rule for the total steps gives it.", **limits)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SprintSettings(Settings):
    """Sprint's hyperparameters. None has to be given: rules set them from the run's length."""

    sharding: ShardingName = "optimizer_state"
    schedule: ScheduleName = "inverse"
    weight_decay_mask: DecayMask = "hidden"
    weight_average: AverageName = "growing"
    echo_limit: int = 4
    grad_clip: float | None = GRAD_CLIP
    learning_rate: float | None = _by_rule("The peak learning rate.", at_least=0)  # type: ignore[assignment]
    weight_decay: float | None = _by_rule("The weight decay.", at_least=0)  # type: ignore[assignment]
    average_span_factor: float | None = _by_rule(  # type: ignore[assignment]
        "The fraction of the steps so far that the average spans.", above=0
    )

    beta1: float | None = _by_rule("Decay of the momentum.", at_least=0, below=1, search=True)
    gradient_share: float | None = _by_rule(
        "The newest gradient's weight beside the momentum.", at_least=0, below=1
    )
    beta2: float | None = _by_rule("Decay of the second moment.", at_least=0, below=1, search=True)
    factor_decay: float | None = _by_rule("Decay of the Kronecker factors.", at_least=0, below=1)
    precondition_frequency: int | None = _by_rule(
        "The eigenbases are updated every so many steps.", at_least=1, traced=True
    )
    max_preconditioner_dim: int = setting(
        BLOCK_SIZE, "A block costs at most as much as a square of this side.", at_least=1
    )
    max_state_factor: float | None = setting(
        None,
        "Blocks are made small enough for a state of at most so many times the weights.",
        at_least=7,
        traced=False,
    )
    fine_tuning: bool | None = setting(
        None, "Whether the first weights are trained ones. If null, their values show it."
    )
    learning_rate_factor: float = setting(1.0, "Multiplies the learning rate.", at_least=0)
    weight_decay_factor: float = setting(1.0, "Multiplies the weight decay.", at_least=0)

    def hyperparameters(self) -> dict[str, Any]:
        """Returns the values that the update rule takes."""
        return {name: getattr(self, name) for name in Hyperparameters._fields}

    def constants(self) -> Constants:
        """Returns the fitted constants. An ablation overrides this."""
        return CONSTANTS

    def resolve(self, run: RunInfo) -> Self:
        """Applies the rules for the run's length, and decides whether the run is a fine-tuning.

        The two factors become 1 as they are applied, so that they count only once.
        """
        values = hyperparameters_for(
            run.total_steps,
            learning_rate_factor=self.learning_rate_factor,
            weight_decay_factor=self.weight_decay_factor,
            **self.hyperparameters(),
        )
        fine_tuning = self.fine_tuning
        if fine_tuning is None:
            fine_tuning = is_pretrained(run.params, run.roles)
        log_fine_tuning(bool(fine_tuning))
        return dataclasses.replace(
            self,
            **values._asdict(),
            learning_rate_factor=1.0,
            weight_decay_factor=1.0,
            fine_tuning=fine_tuning,
        )


def build(s: SprintSettings, context: Context) -> optax.GradientTransformation:
    """Returns W ← W − η (c U + λ W), with KL-SOAP's direction U and a scale c for each layer."""
    chain = transformations(
        Hyperparameters(**s.hyperparameters()),
        roles=context.roles,
        learning_rate=context.learning_rate,
        add_weight_decay=context.add_weight_decay(),
        spread=context.spread,
        constants=s.constants(),
    )
    if s.fine_tuning is False:
        return named_chain(chain)
    return named_chain(with_fine_tuning(chain, context.roles, s.fine_tuning))


SUBMISSION = Submission(SprintSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
