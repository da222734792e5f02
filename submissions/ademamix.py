"""AdEMAMix: AdamW with a second, much slower momentum (arXiv 2409.03137)."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import optax

from . import optim
from .core import AdamSettings, Context, RunInfo, Settings, ShardingName, Submission, setting


@dataclass(frozen=True, kw_only=True)
class AdemamixSettings(AdamSettings):
    """The defaults are those of the leaderboard's entry `ademamix_golden`."""

    SELF_TUNING: ClassVar[dict[str, object]] = Settings.SELF_TUNING

    sharding: ShardingName = "optimizer_state"  # Replicated, three moments fill an official GPU.
    learning_rate: float = 3.88e-4
    beta1: float = 0.811
    beta2: float = 0.99983
    weight_decay: float = 0.047
    grad_clip: float | None = 0.5
    beta3: float = setting(0.99887, "Decay of the slow momentum.", above=0, below=1, search=True)
    alpha: float = setting(8.54, "Weight of the slow momentum.", at_least=0)
    slow_warmup_factor: float = setting(
        0.596, "The warm-up of alpha and beta3, as a fraction of the total steps.", at_least=0
    )
    alpha_warmup_steps: int | None = setting(
        None,
        "The warm-up of alpha in steps, in place of slow_warmup_factor.",
        at_least=0,
        traced=True,
    )
    beta3_warmup_steps: int | None = setting(
        None,
        "The warm-up of beta3 in steps, in place of slow_warmup_factor.",
        at_least=0,
        traced=True,
    )

    def resolve(self, run: RunInfo) -> Self:
        """Returns the settings with both warm-ups in steps."""
        steps = round(self.slow_warmup_factor * run.total_steps)
        alpha_steps, beta3_steps = self.alpha_warmup_steps, self.beta3_warmup_steps
        return replace(
            self,
            alpha_warmup_steps=steps if alpha_steps is None else alpha_steps,
            beta3_warmup_steps=steps if beta3_steps is None else beta3_steps,
        )


def build(s: AdemamixSettings, context: Context) -> optax.GradientTransformation:
    """Returns w ← w − η ((m̂ + alpha s) / (√v̂ + ε) + λ w), where s is the slow momentum."""
    assert s.alpha_warmup_steps is not None and s.beta3_warmup_steps is not None
    ademamix = optim.scale_by_ademamix(
        b1=s.beta1,
        b2=s.beta2,
        b3=s.beta3,
        alpha=s.alpha,
        eps=s.epsilon,
        alpha_warmup_steps=s.alpha_warmup_steps,
        b3_warmup_steps=s.beta3_warmup_steps,
    )
    return context.descend(ademamix)


SUBMISSION = Submission(AdemamixSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
