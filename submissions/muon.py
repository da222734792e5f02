"""Muon on the hidden matrices, scaled to Adam's RMS, and NAdamW on the rest (arXiv 2502.16982)."""

import optax

from .core import Context, Submission
from .core.features.matrix_optimizers import MuonSettings, descend_by_role


def build(s: MuonSettings, context: Context) -> optax.GradientTransformation:
    """Returns W ← W − η (scale · NewtonSchulz(momentum) + λ W); see `optim.scale_by_muon`."""
    return descend_by_role(s, context, hidden=s.muon(context), rest=s.nadam())


SUBMISSION = Submission(MuonSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
