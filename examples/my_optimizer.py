"""AdaBelief (arXiv 2010.07468), as a whole submission."""

from dataclasses import dataclass

import optax

from submissions.core import Context, Settings, Submission, setting


@dataclass(frozen=True, kw_only=True)
class MySettings(Settings):
    learning_rate: float = 2e-3
    beta1: float = setting(0.9, "The momentum's decay.", at_least=0, below=1, search=True)
    beta2: float = setting(0.995, "The surprise's decay.", at_least=0, below=1, search=True)


def build(s: MySettings, context: Context) -> optax.GradientTransformation:
    return context.descend(optax.scale_by_belief(s.beta1, s.beta2))


SUBMISSION = Submission(MySettings, build, traced=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
