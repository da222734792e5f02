"""NorMuon: Muon with a second moment for each neuron, and NAdamW on the rest (arXiv 2510.05491)."""

from dataclasses import dataclass

import optax

from . import optim
from .core import Context, Submission, setting
from .core.features.matrix_optimizers import MuonSettings, descend_by_role


@dataclass(frozen=True, kw_only=True)
class NorMuonSettings(MuonSettings):
    """Muon's hyperparameters, and the decay of the neurons' second moment."""

    neuron_decay: float = setting(
        0.95, "Decay of each neuron's second moment, the paper's β₂.", at_least=0, below=1
    )


def build(s: NorMuonSettings, context: Context) -> optax.GradientTransformation:
    """Returns Muon's update, divided by each neuron's RMS; see `optim.scale_by_neuron_rms`."""
    normuon = optax.chain(s.muon(context), optim.scale_by_neuron_rms(decay=s.neuron_decay))
    return descend_by_role(s, context, hidden=normuon, rest=s.nadam())


SUBMISSION = Submission(NorMuonSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
