"""SOAP: Adam in the eigenbasis of Shampoo's factors, on the hidden matrices (arXiv 2409.11321)."""

from dataclasses import dataclass

import optax

from . import optim
from .core import Context, Submission, setting
from .core.features.matrix_optimizers import MatrixSettings, descend_by_role


@dataclass(frozen=True, kw_only=True)
class SoapSettings(MatrixSettings):
    """`beta1`, `beta2` and `epsilon` serve both Adam in the eigenbasis and Adam on the rest."""

    beta1: float = 0.95
    beta2: float = 0.99
    factor_decay: float | None = setting(
        None, "Decay of the Kronecker factors. If null, it is beta2.", at_least=0, below=1
    )
    max_preconditioner_dim: int = setting(
        1024, "Matrices are cut into blocks with sides up to this.", at_least=2
    )
    precondition_frequency: int = setting(
        40, "The eigenbases are updated every so many steps.", at_least=1, traced=True
    )


def build(s: SoapSettings, context: Context) -> optax.GradientTransformation:
    """Returns W ← W − η (Q_L Adam(Q_Lᵀ G Q_R) Q_Rᵀ + λ W); see `optim.scale_by_soap`."""
    soap = optim.scale_by_soap(
        b1=s.beta1,
        b2=s.beta2,
        eps=s.epsilon,
        factor_decay=s.factor_decay,
        block_size=s.max_preconditioner_dim,
        basis_interval=s.precondition_frequency,
        spread=context.spread,
    )
    adam = optax.scale_by_adam(b1=s.beta1, b2=s.beta2, eps=s.epsilon)
    return descend_by_role(s, context, hidden=soap, rest=adam)


SUBMISSION = Submission(SoapSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
