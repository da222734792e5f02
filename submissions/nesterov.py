"""SGD with Nesterov momentum. Weight decay is added before the momentum, as in the reference."""

import optax

from .core import Context, MomentumSettings, Submission


def build(s: MomentumSettings, context: Context) -> optax.GradientTransformation:
    """Returns m ← β₁ m + d, and w ← w − η (β₁ m + d), where d = g + λ w."""
    sgd = optax.sgd(context.learning_rate, s.beta1, nesterov=True)
    return optax.chain(context.add_weight_decay(), sgd)


SUBMISSION = Submission(MomentumSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
