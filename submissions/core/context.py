"""What an algorithm's builder is told besides its settings."""

import dataclasses

import jax
import optax

from .. import optim
from ..optim.spread import Spread
from .harness import Tree
from .settings import Settings


@dataclasses.dataclass(frozen=True)
class Context:
    """The builder runs inside the compiled step, so these describe the step being taken.

    Attributes:
        learning_rate: This step's rate, with the schedule applied.
        step: The number of updates applied so far. Skipped steps do not count.
        horizon: The number of steps that the schedule spans.
        roles: A tree like the parameters, with each one's `Role`.
        spread: Deals a stack of matrices out to the devices, if `sharding` splits the state.
    """

    learning_rate: jax.Array
    step: jax.Array
    horizon: float
    roles: Tree
    spread: Spread
    _settings: Settings

    def add_weight_decay(self) -> optax.GradientTransformation:
        """Adds `weight_decay * p` to the leaves that `weight_decay_mask` selects."""
        decay, everywhere = self._settings.weight_decay, self._settings.weight_decay_mask == "all"
        return optax.stateless_with_tree_map(
            lambda u, p: u + decay * p if everywhere or p.ndim > 1 else u
        )

    def descend(self, *direction: optax.GradientTransformation) -> optax.GradientTransformation:
        """The usual chain: a direction, then decoupled weight decay, then minus the rate."""
        return optax.chain(*direction, self.add_weight_decay(), optax.scale(-self.learning_rate))

    def by_role(
        self, hidden: optax.GradientTransformation, rest: optax.GradientTransformation
    ) -> optax.GradientTransformation:
        """`hidden` gets the hidden matrices, folded to (fan-in, fan-out); `rest` gets all else."""
        return optim.on_matrices(hidden, rest, jax.tree.map(lambda role: role.fold, self.roles))
