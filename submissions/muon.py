"""Muon on the hidden matrices, scaled to Adam's RMS, and NAdamW on the rest (arXiv 2502.16982)."""

from dataclasses import dataclass
from typing import Literal

import optax

from . import optim
from .core import Context, Submission, setting
from .core.matrix_optimizers import MatrixSettings, descend_by_role


@dataclass(frozen=True, kw_only=True)
class MuonSettings(MatrixSettings):
    """`beta1`, `beta2` and `epsilon` belong to the Adam side."""

    momentum: float = setting(0.95, "Decay of Muon's momentum.", at_least=0, below=1, search=True)
    nesterov: bool = setting(True, "Whether Muon's momentum looks one step ahead.")
    scaling: Literal["match_rms", "spectral"] = setting(
        "match_rms",
        "Scale updates by 0.2 sqrt(longer side), or with spectral, by sqrt(max(1, out / in)).",
    )
    newton_schulz_steps: int = setting(
        5, "How many Newton-Schulz iterations orthogonalise a matrix.", at_least=1, at_most=50
    )
    newton_schulz_dtype: Literal["float32", "bfloat16"] = setting(
        "bfloat16", "The type in which the Newton-Schulz iteration multiplies."
    )
    adam_rate_factor: float = setting(
        1.0,
        "Multiplies the learning rate of the parameters that NAdam trains.",
        at_least=0,
        search=(0.25, 4.0),
    )


def muon_direction(s: MuonSettings, context: Context) -> optax.GradientTransformation:
    """Returns the transformation of the hidden matrices."""
    return optim.scale_by_muon(
        momentum=s.momentum,
        nesterov=s.nesterov,
        steps=s.newton_schulz_steps,
        scaling=s.scaling,
        dtype=s.newton_schulz_dtype,
        spread=context.spread,
    )


def nadam_direction(s: MuonSettings) -> optax.GradientTransformation:
    """Returns the transformation of all other parameters."""
    nadam = optim.scale_by_nadam(b1=s.beta1, b2=s.beta2, eps=s.epsilon)
    return optax.chain(nadam, optax.scale(s.adam_rate_factor))


def build(s: MuonSettings, context: Context) -> optax.GradientTransformation:
    return descend_by_role(s, context, hidden=muon_direction(s, context), rest=nadam_direction(s))


SUBMISSION = Submission(MuonSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
