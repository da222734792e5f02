"""NAdamW, the benchmark's baseline: AdamW with Nesterov momentum (arXiv 2306.07179)."""

import optax

from . import optim
from .core import AdamSettings, Context, Submission


def build(s: AdamSettings, context: Context) -> optax.GradientTransformation:
    return context.descend(optim.scale_by_nadam(s.beta1, s.beta2, s.epsilon))


SUBMISSION = Submission(AdamSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
