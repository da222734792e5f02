"""Cautious NAdamW: coordinates whose momentum opposes their gradient wait (arXiv 2411.16085)."""

import optax

from . import optim
from .core import AdamSettings, Context, Submission


def build(s: AdamSettings, context: Context) -> optax.GradientTransformation:
    return context.descend(optim.cautious(optim.scale_by_nadam(s.beta1, s.beta2, s.epsilon)))


SUBMISSION = Submission(AdamSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
