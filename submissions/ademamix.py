"""AdEMAMix: AdamW with a second, much slower momentum (arXiv 2409.03137)."""

from dataclasses import dataclass
from typing import ClassVar

import optax

from . import optim
from .core import AdamSettings, Context, Settings, ShardingName, Submission, setting


@dataclass(frozen=True, kw_only=True)
class AdemamixSettings(AdamSettings):
    SELF_TUNING: ClassVar[dict[str, object]] = Settings.SELF_TUNING

    sharding: ShardingName = "optimizer_state"  # Three whole moments crowd an official GPU.
    learning_rate: float = 2e-3
    beta1: float = 0.8
    beta2: float = 0.995
    weight_decay: float = 0.1
    grad_clip: float | None = 0.5
    beta3: float = setting(0.9995, "Decay of the slow momentum.", above=0, below=1, search=True)
    alpha: float = setting(8.0, "Weight of the slow momentum.", at_least=0)
    alpha_warmup_steps: int = setting(
        500_000,
        "The slow momentum's weight rises to alpha over this many steps.",
        at_least=0,
        traced=True,
    )
    beta3_warmup_steps: int = setting(
        500_000,
        "The slow momentum's decay rises to beta3 over this many steps.",
        at_least=0,
        traced=True,
    )


def build(s: AdemamixSettings, context: Context) -> optax.GradientTransformation:
    warmups = s.alpha_warmup_steps, s.beta3_warmup_steps
    return context.descend(
        optim.scale_by_ademamix(s.beta1, s.beta2, s.beta3, s.alpha, s.epsilon, *warmups)
    )


SUBMISSION = Submission(AdemamixSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
