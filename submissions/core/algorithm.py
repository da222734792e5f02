"""Authoring: an algorithm's own parts, and what its builder is told about the step."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import jax
import optax

from .. import optim
from ..optim.chains import add_decay, taking_any_extras
from ..optim.role import Roles
from ..optim.spread import Spread
from .gradients import Gradient
from .settings import Settings
from .workload import Params

S = TypeVar("S", bound=Settings)


@dataclasses.dataclass(frozen=True)
class Context:
    """The builder runs inside the compiled step, so these describe the step being taken.

    Attributes:
        learning_rate: This step's rate, with the schedule applied.
        step: The number of updates applied so far. Skipped steps do not count.
        horizon: The number of steps that the schedule spans.
        roles: A tree like the parameters, with each one's `Role`.
        spread: Pass it to a matrix transformation as `spread=`. The devices then share that
            transformation's work, and its periodic work does not make the host wait at each step.
        rng: A random key that is new at each step, and is not the one that the model gets.
        loss: The batch's mean loss.
        grad_norm: The gradient's global norm, before it is clipped.
    """

    learning_rate: jax.Array
    step: jax.Array
    horizon: float
    roles: Roles
    spread: Spread
    rng: jax.Array
    loss: jax.Array
    grad_norm: jax.Array
    _settings: Settings

    def add_weight_decay(self) -> optax.GradientTransformation:
        """Adds `weight_decay * p` to the leaves that `weight_decay_mask` selects."""
        return add_decay(self._settings.weight_decay, self._settings.weight_decay_mask, self.roles)

    def descend(self, *direction: optax.GradientTransformation) -> optax.GradientTransformation:
        """Returns the usual chain: a direction, decoupled weight decay, and minus the rate."""
        links = map(taking_any_extras, direction)
        return optax.chain(*links, self.add_weight_decay(), optax.scale(-self.learning_rate))

    def by_role(
        self, hidden: optax.GradientTransformation, rest: optax.GradientTransformation
    ) -> optax.GradientTransformation:
        """`hidden` gets the hidden matrices, folded to (fan-in, fan-out); `rest` gets all else."""
        return optim.on_matrices(hidden, rest, self.roles)


@dataclasses.dataclass(frozen=True)
class Algorithm(Generic[S]):
    """The parts of a `Submission` that the step calls. That class documents them."""

    settings: type[S]
    build: Callable[[S, Context], optax.GradientTransformation]
    _: dataclasses.KW_ONLY
    gradient: Callable[[S, Callable[[Params], Gradient], Params], Gradient] | None = None
    eval_params: Callable[[S, optax.OptState, Params], Params] | None = None
    metrics: Callable[[S, optax.OptState, Params], Mapping[str, jax.Array]] | None = None
    traced: bool = False
    clips: bool = False
    finite_updates: bool = False

    def gradient_of(
        self, settings: S, gradient_at: Callable[[Params], Gradient], params: Params
    ) -> Gradient:
        own = self.gradient
        return own(settings, gradient_at, params) if own else gradient_at(params)

    def result(self, settings: S, optimizer_state: optax.OptState, params: Params) -> Params:
        """Returns the weights that the algorithm offers for evaluation."""
        return self.eval_params(settings, optimizer_state, params) if self.eval_params else params
