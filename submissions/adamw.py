"""AdamW: Adam with decoupled weight decay (Loshchilov and Hutter 2019, arXiv 1711.05101)."""

import optax

from .core import AdamSettings, Context, Submission


def build(s: AdamSettings, context: Context) -> optax.GradientTransformation:
    """Returns w ← w − η (m̂ / (√v̂ + ε) + λ w), with Adam's bias-corrected moments."""
    return context.descend(optax.scale_by_adam(b1=s.beta1, b2=s.beta2, eps=s.epsilon))


SUBMISSION = Submission(AdamSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
