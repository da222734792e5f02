"""LAMB: Adam with each layer's step scaled to its weights' norm (arXiv 1904.00962)."""

from dataclasses import dataclass

import optax

from .core import AdamSettings, Context, Submission


@dataclass(frozen=True, kw_only=True)
class LambSettings(AdamSettings):
    """LAMB's hyperparameters."""

    learning_rate: float = 5e-3  # The fraction of its norm by which a layer moves in one step.
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-6
    warmup_factor: float = 0.05


def build(s: LambSettings, context: Context) -> optax.GradientTransformation:
    """Returns w ← w − η u ‖w‖ / ‖u‖ for each leaf, where u = m̂ / (√v̂ + ε) + λ w."""
    return optax.chain(
        optax.scale_by_adam(b1=s.beta1, b2=s.beta2, eps=s.epsilon),
        context.add_weight_decay(),
        optax.scale_by_trust_ratio(),
        optax.scale(-context.learning_rate),
    )


SUBMISSION = Submission(LambSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
