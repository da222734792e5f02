"""Lion: the sign of an interpolated momentum (arXiv 2302.06675)."""

from dataclasses import dataclass
from typing import ClassVar

import optax

from .core import AdamSettings, Context, Settings, Submission, setting


@dataclass(frozen=True, kw_only=True)
class LionSettings(Settings):
    """Lion's hyperparameters."""

    SELF_TUNING: ClassVar[dict[str, object]] = AdamSettings.SELF_TUNING

    learning_rate: float = 2e-4
    weight_decay: float = 0.5
    beta1: float = setting(
        0.95, "The momentum's weight in the direction.", at_least=0, below=1, search=True
    )
    beta2: float = setting(0.98, "Decay of the momentum.", at_least=0, below=1, search=True)


def build(s: LionSettings, context: Context) -> optax.GradientTransformation:
    """Returns w ← w − η (sign(β₁ m + (1 − β₁) g) + λ w), and m ← β₂ m + (1 − β₂) g."""
    return context.descend(optax.scale_by_lion(b1=s.beta1, b2=s.beta2))


SUBMISSION = Submission(LionSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
