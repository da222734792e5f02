"""Blocked Shampoo with grafting, with the winning entry's hyperparameters (arXiv 2309.06497)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import jax.numpy as jnp
import optax

from . import optim
from .core import Context, HyperparameterError, Submission, setting
from .core.features.matrix_optimizers import MatrixSettings, descend_by_role


@dataclass(frozen=True, kw_only=True)
class ShampooSettings(MatrixSettings):
    """Shampoo's hyperparameters, under the names that the winning entry gave them."""

    IGNORED: ClassVar[dict[str, str]] = {
        **MatrixSettings.IGNORED,
        **dict.fromkeys(("communication_dtype", "communicate_params"), "JAX lays out the work"),
    }

    epsilon: float = setting(1e-8, "Added to the factors' eigenvalues.", above=0)
    max_preconditioner_dim: int = setting(
        1024, "Matrices are cut into blocks with sides up to this.", at_least=2
    )
    precondition_frequency: int = setting(
        100, "The factors' roots are computed every so many steps.", at_least=1, traced=True
    )
    start_preconditioning_step: int = setting(
        -1,
        "The step of the first roots. With -1, it is precondition_frequency.",
        at_least=-1,
        traced=True,
    )
    inv_root_override: int = setting(
        0,
        "Which inverse root of each factor is taken. With 0, it is the fourth.",
        at_least=0,
        traced=True,
    )
    exponent_multiplier: float = setting(1.0, "Multiplies the roots' exponent.", above=0)
    grafting_type: Literal["adam", "sgd"] = setting(
        "adam",
        "The method that sets each block's step length, and trains all but the hidden matrices.",
    )
    grafting_epsilon: float = setting(1e-8, "Adam's epsilon.", above=0)
    use_nadam: bool = setting(True, "Whether the gradient's average looks one step ahead.")
    use_momentum: bool = setting(False, "Whether Nesterov momentum follows the weight decay.")
    momentum: float = setting(
        0.9, "Decay of the momentum that use_momentum adds.", at_least=0, at_most=1
    )
    use_normalized_grafting: bool = setting(
        False, "Normalised grafting is not supported, so this must be false."
    )
    use_cosine_decay: bool = setting(True, "If false, the schedule is constant.")

    def __post_init__(self) -> None:
        if not self.use_cosine_decay:
            object.__setattr__(self, "schedule", "constant")

    @classmethod
    def _check_given(cls, values: Mapping[str, object]) -> None:
        schedule = values.get("schedule", "constant")
        if values.get("use_cosine_decay") is False and schedule != "constant":
            raise HyperparameterError(
                "'use_cosine_decay' and 'schedule' contradict each other: false asks for a "
                f"constant learning rate, and the schedule is {schedule!r}. Keep one."
            )

    def check(self) -> None:
        """Raises `HyperparameterError` for a combination that is not supported."""
        super().check()
        if self.use_momentum and self.momentum == 1:
            raise HyperparameterError("With use_momentum, momentum must be below 1.")
        if self.use_momentum and self.hyperball:
            raise HyperparameterError(
                "use_momentum averages the steps after the weight decay, which hyperball replaces. "
                "Set one of them to false."
            )
        if self.use_normalized_grafting:
            raise HyperparameterError("use_normalized_grafting is not supported. Set it to false.")


def build(s: ShampooSettings, context: Context) -> optax.GradientTransformation:
    """Returns W ← W − η (L^-¼ M R^-¼ + λ W), with the direction at the grafted method's norm."""
    interval, start = s.precondition_frequency, s.start_preconditioning_step
    shampoo = optim.scale_by_shampoo(
        b1=s.beta1,
        b2=s.beta2,
        eps=s.epsilon,
        nesterov=s.use_nadam,
        block_size=s.max_preconditioner_dim,
        root_interval=interval,
        start_step=jnp.where(start < 0, interval, start),
        power=s.exponent_multiplier / jnp.where(s.inv_root_override > 0, s.inv_root_override, 4),
        grafting=s.grafting_type,
        grafting_eps=s.grafting_epsilon,
        spread=context.spread,
    )
    graft = optim.scale_by_graft(
        b1=s.beta1, b2=s.beta2, eps=s.grafting_epsilon, nesterov=s.use_nadam, method=s.grafting_type
    )
    if not s.use_momentum:
        return descend_by_role(s, context, hidden=shampoo, rest=graft)
    # The factor makes the momentum an average, as the winning entry's is, and not a sum.
    sgd = optax.sgd(context.learning_rate * (1 - s.momentum), s.momentum, nesterov=True)
    return optax.chain(context.by_role(shampoo, graft), context.add_weight_decay(), sgd)


SUBMISSION = Submission(ShampooSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
