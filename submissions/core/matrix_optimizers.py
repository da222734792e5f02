"""Authoring: what the optimizers share that treat the hidden matrices apart from the rest."""

from dataclasses import dataclass

import optax

from .. import optim
from .algorithm import Context
from .fields import setting
from .settings import AdamSettings, ShardingName


@dataclass(frozen=True, kw_only=True)
class MatrixSettings(AdamSettings):
    """The hyperparameters of every matrix optimizer."""

    sharding: ShardingName = "optimizer_state"
    hyperball: bool = setting(
        False,
        "Keep each hidden matrix at its initial norm, in place of its weight decay. The learning "
        "rate is then the length of a step as a fraction of that norm.",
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
    on_sphere = optax.chain(hidden, optim.scale_by_hyperball(context.learning_rate))
    return context.by_role(hidden=on_sphere, rest=context.descend(rest))
