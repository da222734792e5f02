"""Sprint with a key for the strength of each adaptive part. All its variants share a compile."""

from dataclasses import dataclass, replace

import optax

from submissions import sprint
from submissions.core import Context, Submission
from submissions.optim.recipe import Strengths

_FULL = Strengths._field_defaults


@dataclass(frozen=True, kw_only=True)
class AblatedSettings(sprint.SprintSettings):
    loss_power: float = _FULL["loss_power"]
    scale_power: float = _FULL["scale_power"]
    weighting: float = _FULL["weighting"]
    caution: float = _FULL["caution"]
    decay_power: float = _FULL["decay_power"]


def build(s: AblatedSettings, context: Context) -> optax.GradientTransformation:
    strengths = Strengths(*(getattr(s, name) for name in Strengths._fields))
    now = context.learning_rate, context.loss, context.grad_norm
    recipe = replace(sprint._recipe(s, context), strengths=strengths)
    return recipe.step(context.add_weight_decay(), *now)


SUBMISSION = Submission(AblatedSettings, build, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
