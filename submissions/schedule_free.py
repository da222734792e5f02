"""Schedule-free AdamW: weight averaging in place of learning-rate decay (arXiv 2405.15682)."""

from dataclasses import dataclass
from typing import ClassVar

import optax

from . import optim
from .core import AdamSettings, Context, ScheduleName, Submission, setting


@dataclass(frozen=True, kw_only=True)
class ScheduleFreeSettings(AdamSettings):
    """Schedule-free AdamW's hyperparameters."""

    SELF_TUNING: ClassVar[dict[str, object]] = {"label_smoothing": 0.2}

    learning_rate: float = 2.5e-3
    schedule: ScheduleName = "constant"
    warmup_factor: float = 0.015
    beta1: float = setting(
        0.9, "The average's weight in the training weights.", at_least=0.01, at_most=1
    )


def build(s: ScheduleFreeSettings, context: Context) -> optax.GradientTransformation:
    """Returns z ← z − η (g / (√v̂ + ε) + λ y), with g taken at y = β₁ mean(z) + (1 − β₁) z."""
    return optim.schedule_free_adamw(
        learning_rate=context.learning_rate,
        b1=s.beta1,
        b2=s.beta2,
        eps=s.epsilon,
        weight_decay=context.add_weight_decay(),
    )


def eval_params(
    s: ScheduleFreeSettings, state: optax.OptState, params: optax.Params
) -> optax.Params:
    """Returns the average of the iterates z, which is what is evaluated."""
    return optim.schedule_free_eval_params(state, params, s.beta1)


SUBMISSION = Submission(
    ScheduleFreeSettings,
    build,
    eval_params=eval_params,
    # The winning entry's, where they differ from the baseline's.
    batch_sizes={"fastmri": 16, "librispeech_conformer": 224, "librispeech_deepspeech": 128},
    traced=True,
    finite_updates=True,
)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
