"""Muon on the hidden matrices, scaled to Adam's RMS, and NAdamW on the rest (arXiv 2502.16982)."""

import optax

from . import optim
from .core import Context, Submission
from .core.matrix_optimizers import MuonSettings, descend_by_role


def build(s: MuonSettings, context: Context) -> optax.GradientTransformation:
    muon = optim.scale_by_muon(
        momentum=s.momentum,
        nesterov=s.nesterov,
        steps=s.newton_schulz_steps,
        scaling=s.scaling,
        dtype=s.newton_schulz_dtype,
        spread=context.spread,
    )
    nadam = optim.scale_by_nadam(b1=s.beta1, b2=s.beta2, eps=s.epsilon)
    rest = optax.chain(nadam, optax.scale(s.adam_rate_factor))
    return descend_by_role(s, context, hidden=muon, rest=rest)


SUBMISSION = Submission(MuonSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
