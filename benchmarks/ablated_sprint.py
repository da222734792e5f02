"""Sprint with its parts as hyperparameters, so that a race can switch each one off."""

from dataclasses import dataclass

import optax

from submissions.core import Context, Submission, setting
from submissions.optim.sprint import CONSTANTS, Hyperparameters, transformations
from submissions.optim.transforms import named_chain
from submissions.sprint import SprintSettings


@dataclass(frozen=True, kw_only=True)
class AblatedSettings(SprintSettings):
    flat_power: float = setting(CONSTANTS.flat_power, "At 0, the direction is KL-SOAP's own.")
    smallest_factor: float = setting(
        CONSTANTS.smallest_factor, "At 1, small weights take whole steps."
    )


def build(s: AblatedSettings, context: Context) -> optax.GradientTransformation:
    constants = CONSTANTS._replace(flat_power=s.flat_power, smallest_factor=s.smallest_factor)
    chain = transformations(
        Hyperparameters(**s.hyperparameters()),
        roles=context.roles,
        learning_rate=context.learning_rate,
        add_weight_decay=context.add_weight_decay(),
        spread=context.spread,
        constants=constants,
    )
    return named_chain(chain)


SUBMISSION = Submission(AblatedSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
