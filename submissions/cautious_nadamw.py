"""Cautious NAdamW: skips coordinates whose update opposes the gradient (arXiv 2411.16085)."""

import optax

from . import optim
from .core import AdamSettings, Context, Submission


def build(s: AdamSettings, context: Context) -> optax.GradientTransformation:
    """Returns w ← w − η (u · mask / mean(mask) + λ w), with NAdam's u and mask = [u g > 0]."""
    nadam = optim.scale_by_nadam(b1=s.beta1, b2=s.beta2, eps=s.epsilon)
    return context.descend(optim.cautious(nadam))


SUBMISSION = Submission(AdamSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
