"""KL-SOAP on the hidden matrices, and NAdamW on the rest (arXiv 2509.03378)."""

from dataclasses import dataclass

import optax

from . import optim
from .core import Context, Submission, setting
from .core.features.matrix_optimizers import WithNadamSettings, descend_by_role


@dataclass(frozen=True, kw_only=True)
class KlSoapSettings(WithNadamSettings):
    """`beta1`, `beta2` and `epsilon` serve both Adam in the eigenbasis and NAdam on the rest."""

    beta1: float = 0.9
    beta2: float = 0.95
    factor_decay: float | None = setting(
        None, "Decay of the Kronecker factors. If null, it is beta2.", at_least=0, below=1
    )
    max_preconditioner_dim: int = setting(
        1024, "Matrices are cut into blocks with sides up to this.", at_least=2
    )
    precondition_frequency: int = setting(
        10, "The eigenbases are updated every so many steps.", at_least=1, traced=True
    )
    precondition_warmup_steps: int = setting(
        30, "So many first steps all update the eigenbases.", at_least=0, traced=True
    )


def build(s: KlSoapSettings, context: Context) -> optax.GradientTransformation:
    """Returns W ← W − η (Q_L Adam(Q_Lᵀ G Q_R) Q_Rᵀ + λ W); see `optim.scale_by_kl_soap`."""
    kl_soap = optim.scale_by_kl_soap(
        b1=s.beta1,
        b2=s.beta2,
        eps=s.epsilon,
        factor_decay=s.factor_decay,
        block_size=s.max_preconditioner_dim,
        basis_interval=s.precondition_frequency,
        basis_warmup_steps=s.precondition_warmup_steps,
        spread=context.spread,
    )
    return descend_by_role(s, context, hidden=kl_soap, rest=s.nadam())


SUBMISSION = Submission(KlSoapSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
