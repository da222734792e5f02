"""Sprint with its parts as hyperparameters, so that a race can switch each one off."""

from dataclasses import dataclass

from submissions.core import Submission, setting
from submissions.optim.sprint import CONSTANTS, Constants
from submissions.sprint import SprintSettings, build


@dataclass(frozen=True, kw_only=True)
class AblatedSettings(SprintSettings):
    """Sprint's hyperparameters, and two of its constants."""

    flat_power: float = setting(CONSTANTS.flat_power, "At 0, the direction is KL-SOAP's own.")
    smallest_factor: float = setting(
        CONSTANTS.smallest_factor, "At 1, small weights take full steps."
    )

    def constants(self) -> Constants:
        """Returns the fitted constants, with these two replaced."""
        return CONSTANTS._replace(flat_power=self.flat_power, smallest_factor=self.smallest_factor)


SUBMISSION = Submission(AblatedSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
