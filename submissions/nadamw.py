"""NAdamW, the benchmark's baseline: AdamW with Nesterov momentum (arXiv 2306.07179)."""

import optax

from . import optim
from .core import AdamSettings, Context, Submission


def build(s: AdamSettings, context: Context) -> optax.GradientTransformation:
    """Returns w ← w − η ((β₁ m + (1 − β₁) g) / (1 − β₁^t) / (√v̂ + ε) + λ w)."""
    return context.descend(optim.scale_by_nadam(b1=s.beta1, b2=s.beta2, eps=s.epsilon))


SUBMISSION = Submission(AdamSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
