"""Authoring: an algorithm's own parts, and what its builder is told about the step."""

import dataclasses
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import optax

from .. import optim
from ..optim.spread import Spread
from .gradients import Gradient
from .roles import Roles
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
    """

    learning_rate: jax.Array
    step: jax.Array
    horizon: float
    roles: Roles
    spread: Spread
    _settings: Settings

    def add_weight_decay(self) -> optax.GradientTransformation:
        """Adds `weight_decay * p` to the leaves that `weight_decay_mask` selects."""
        decay, everywhere = self._settings.weight_decay, self._settings.weight_decay_mask == "all"
        return optax.stateless_with_tree_map(
            lambda u, p: u + decay * p if everywhere or p.ndim > 1 else u
        )

    def descend(self, *direction: optax.GradientTransformation) -> optax.GradientTransformation:
        """Returns the usual chain: a direction, decoupled weight decay, and minus the rate."""
        return optax.chain(*direction, self.add_weight_decay(), optax.scale(-self.learning_rate))

    def by_role(
        self, hidden: optax.GradientTransformation, rest: optax.GradientTransformation
    ) -> optax.GradientTransformation:
        """`hidden` gets the hidden matrices, folded to (fan-in, fan-out); `rest` gets all else."""
        return optim.on_matrices(hidden, rest, jax.tree.map(lambda role: role.fold, self.roles))


@dataclasses.dataclass(frozen=True)
class Algorithm(Generic[S]):
    """The parts of a `Submission` that the step calls. That class documents them."""

    settings: type[S]
    build: Callable[[S, Context], optax.GradientTransformation]
    _: dataclasses.KW_ONLY
    gradient: Callable[[S, Callable[[Params], Gradient], Params], Gradient] | None = None
    eval_params: Callable[[S, optax.OptState, Params], Params] | None = None

    def transformation(self, settings: S, context: Context) -> optax.GradientTransformation:
        """Returns what `build` does, made to accept the extra arguments of `update`."""
        try:
            return optax.with_extra_args_support(self.build(settings, context))
        except jax.errors.ConcretizationTypeError as error:
            raise TypeError(
                "`build` used a traced value where Python needs a plain one, as in `if s.beta > 0`."
                " Use `jnp.where`, or declare that field with `setting(..., traced=False)`."
            ) from error

    def result(self, settings: S, optimizer_state: optax.OptState, params: Params) -> Params:
        """Returns the weights that the algorithm offers for evaluation."""
        return self.eval_params(settings, optimizer_state, params) if self.eval_params else params
