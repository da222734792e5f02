"""Settings and chains for optimizers that treat the hidden matrices apart from the rest."""

from dataclasses import dataclass
from typing import Literal

import optax

from ...optim.adam import scale_by_nadam
from ...optim.hyperball import scale_by_hyperball
from ...optim.muon import scale_by_muon
from ..families import AdamSettings
from ..hyperparameters import setting
from ..settings import ShardingName
from ..step_config import Context


@dataclass(frozen=True, kw_only=True)
class MatrixSettings(AdamSettings):
    """The hyperparameters of every matrix optimizer."""

    sharding: ShardingName = "optimizer_state"
    hyperball: bool = setting(
        False,
        "Keep each hidden matrix at its initial norm, in place of its weight decay. The learning "
        "rate is then the length of a step as a fraction of that norm.",
    )


@dataclass(frozen=True, kw_only=True)
class WithNadamSettings(MatrixSettings):
    """A matrix optimizer that leaves all but the hidden matrices to NAdam."""

    adam_rate_factor: float = setting(
        1.0,
        "Multiplies the learning rate of the parameters that NAdam trains.",
        at_least=0,
        search=(0.25, 4.0),
    )

    def nadam(self) -> optax.GradientTransformation:
        """Returns the direction for those other parameters."""
        nadam = scale_by_nadam(b1=self.beta1, b2=self.beta2, eps=self.epsilon)
        return optax.chain(nadam, optax.scale(self.adam_rate_factor))


@dataclass(frozen=True, kw_only=True)
class MuonSettings(WithNadamSettings):
    """Muon's hyperparameters. `beta1`, `beta2` and `epsilon` are those of NAdam on the rest."""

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

    def muon(self, context: Context) -> optax.GradientTransformation:
        """Returns Muon's direction for the hidden matrices."""
        return scale_by_muon(
            momentum=self.momentum,
            nesterov=self.nesterov,
            steps=self.newton_schulz_steps,
            scaling=self.scaling,
            dtype=self.newton_schulz_dtype,
            spread=context.spread,
        )


def descend_by_role(
    settings: MatrixSettings,
    context: Context,
    *,
    hidden: optax.GradientTransformation,
    rest: optax.GradientTransformation,
) -> optax.GradientTransformation:
    """Returns the whole optimizer, from a direction for the hidden matrices and one for the rest.

    Both get weight decay and the learning rate, unless Hyperball takes the matrices' steps.
    """
    if not settings.hyperball:
        return context.descend(context.by_role(hidden=hidden, rest=rest))
    on_sphere = optax.chain(hidden, scale_by_hyperball(context.learning_rate))
    return context.by_role(hidden=on_sphere, rest=context.descend(rest))
