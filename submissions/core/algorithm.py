"""Authoring: an algorithm's own parts, and what its builder is told about the step."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import jax
import optax

from .. import optim
from ..optim.chains import add_decay_by_role
from ..optim.role import Roles
from ..optim.spread import Spread
from .gradients import Gradient
from .settings import Settings
from .workload import Params, Updates

S = TypeVar("S", bound=Settings)

_REFUSED = "unexpected keyword argument {!r}"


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
    _settings: Settings
    _step_rng: jax.Array | None = None
    loss: jax.Array | float = 0.0
    grad_norm: jax.Array | float = 0.0

    @property
    def rng(self) -> jax.Array:
        key = jax.random.PRNGKey(0) if self._step_rng is None else self._step_rng
        return jax.random.fold_in(key, 2**31 - 1)  # Far from the numbers that a model folds in.

    def add_weight_decay(self) -> optax.GradientTransformation:
        """Adds `weight_decay * p` to the leaves that `weight_decay_mask` selects."""
        decay, mask = self._settings.weight_decay, self._settings.weight_decay_mask
        if mask == "by_role":
            return add_decay_by_role(decay, self.roles)
        return optax.stateless_with_tree_map(
            lambda u, p: u + decay * p if mask == "all" or p.ndim > 1 else u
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
    metrics: Callable[[S, optax.OptState, Params], Mapping[str, jax.Array]] | None = None
    finite_updates: bool = False

    def transformation(self, settings: S, context: Context) -> optax.GradientTransformation:
        """Returns what `build` does, made to accept any of the step's extra arguments."""
        optimizer = optax.with_extra_args_support(self.build(settings, context))

        def update(
            grads: Updates, state: optax.OptState, params: Params | None = None, **extra: object
        ) -> tuple[Updates, optax.OptState]:
            try:
                return optimizer.update(grads, state, params, **extra)
            except TypeError as error:  # An `update` may name the arguments that it takes.
                taken = {k: v for k, v in extra.items() if _REFUSED.format(k) not in str(error)}
                if len(taken) == len(extra):
                    raise
            return update(grads, state, params, **taken)

        return optax.GradientTransformationExtraArgs(optimizer.init, update)

    def result(self, settings: S, optimizer_state: optax.OptState, params: Params) -> Params:
        """Returns the weights that the algorithm offers for evaluation."""
        return self.eval_params(settings, optimizer_state, params) if self.eval_params else params
