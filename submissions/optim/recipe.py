"""Sprint's rules and its update, which the submission and `optim.sprint` share."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from . import pacing
from .adam import scale_by_qhadam
from .chains import averaged, clipped, growing_rate, leaf_squares
from .matrices import on_matrices
from .role import Fold, Role, Roles
from .schedules import Schedule
from .soap import scale_by_tiled_soap
from .spread import UNSPREAD, Spread
from .trees import Params, Scalar, Updates, as_float, zero_count

# So low that every gradient is scaled down: large early ones leave no mark in the moments.
GRAD_CLIP = 1e-3
EPSILON = 1e-10
TILE_SIZE = 512
WIDTH_POWER = 0.25

_SHORTEST = 500  # A shorter horizon has the settings of this one.
_SHORTEST_DECAY = 900  # In steps, about.
_DENSE_ROWS = 4096  # A longer table has few gradients in each row, or too many rows to pay for.
_NARROW = 128  # Up to this fan-in, a matrix has the full rate.


class Ruled(NamedTuple):
    """The settings that follow from the horizon."""

    learning_rate: float
    weight_decay: float
    beta1: float
    gradient_share: float
    beta2: float
    factor_decay: float
    precondition_frequency: int
    average_span_factor: float


def ruled(horizon: int) -> Ruled:
    """Each value was tuned on runs of about 700 steps, and is carried to others by a power law."""
    ratio = 700 / max(horizon, _SHORTEST)
    return Ruled(
        learning_rate=0.022 * ratio**0.38,
        weight_decay=0.6 * ratio ** (1 / 6),
        beta1=1 - 0.12 * ratio ** (1 / 4),
        gradient_share=0.2 * ratio ** (1 / 6),
        beta2=1 - 0.07 * ratio ** (1 / 2),
        factor_decay=1 - 0.03 * ratio ** (1 / 2),
        precondition_frequency=round(10 / ratio ** (1 / 2)),
        average_span_factor=0.1 * ratio ** (1 / 3),
    )


def phases(horizon: int) -> dict[str, float]:
    """The lengths of the inverse schedule's warm-up and decay, as their keys give them."""
    longer = max(horizon, _SHORTEST)
    warmup_steps = 0.05 * (700 / longer) ** (1 / 4) * longer
    return {
        "warmup_factor": min(warmup_steps / horizon, 0.2),
        "decay_steps_factor": max(_SHORTEST_DECAY / horizon, 1.0),
    }


class AverageState(NamedTuple):
    steps: jax.Array
    average: Params


class Strengths(NamedTuple):
    """How strongly each adaptive part acts. Only the ablation changes these."""

    loss_power: Scalar = 1 / 3
    scale_power: Scalar = 1 / 2
    weighting: Scalar = 1
    caution: Scalar = 1
    decay_power: Scalar = 1


def _fold(role: Role) -> tuple[int, int] | None:
    """Every matrix is preconditioned, but for large tables and the heads that mirror them."""
    if role.fold or not role.is_matrix:
        return role.fold
    fold = Fold.of(role.shape, role.axes)
    return fold if max(fold) <= _DENSE_ROWS else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that stays the same through a run."""

    values: Ruled
    roles: Roles
    horizon: Scalar
    grad_clip: Scalar
    epsilon: Scalar
    tile_size: int
    width_power: Scalar
    adaptive_rate: bool
    adaptive_decay: bool
    spread: Spread = UNSPREAD
    strengths: Strengths = Strengths()  # noqa: RUF009  It is a tuple.

    def step(
        self,
        decay: optax.GradientTransformation,
        rate: Scalar,
        loss: Scalar | None,
        grad_norm: Scalar,
    ) -> optax.GradientTransformation:
        """Returns one step's transformation, which takes the clipped gradient.

        Args:
            decay: Adds the weight decay.
            rate: The schedule's rate at this step.
            loss: The batch's loss, if it is known.
            grad_norm: The gradient's norm before it was clipped.
        """
        if self.adaptive_decay:  # It then holds the weights at one size as the rate falls.
            share = rate / jnp.maximum(self.values.learning_rate, 1e-30)
            decay = pacing.cautious(
                decay, share**self.strengths.decay_power, self.strengths.caution
            )
        links = self._direction(), optax.stateless(self._slowed), decay
        if not self.adaptive_rate:
            return optax.chain(*links, optax.scale(-rate))

        # The levels take the place of the second link's empty state. The official runner restores
        # only into a state with the same keys, so checkpoints without levels depend on that.
        def init(params: Params) -> optax.OptState:
            return links[0].init(params), pacing.new_levels(), *[optax.EmptyState()] * 2

        def update(
            grads: Updates, state: optax.OptState, params: Params | None = None
        ) -> tuple[Updates, optax.OptState]:
            moments, levels, *empty = state  # type: ignore[misc]
            levels = pacing.with_step(levels, loss, grad_norm)
            weight = pacing.gradient_weight(levels, grad_norm, self.grad_clip)
            factor = pacing.rate_factor(levels, self.strengths.loss_power, self._highest_factor())
            weighted = optax.scale(weight**self.strengths.weighting)
            chain = optax.chain(weighted, *links, optax.scale(-rate * factor))
            states = (empty[0], moments, empty[0], *empty)
            updates, (_, moments, *_) = chain.update(grads, states, params)
            return updates, (moments, levels, *empty)

        return optax.GradientTransformation(init, update)

    def whole(
        self, decay: optax.GradientTransformation, schedule: Schedule
    ) -> optax.GradientTransformationExtraArgs:
        """Adds what the shared step does for the submission: the clipping and the average."""

        def init(params: Params) -> optax.OptState:
            average = AverageState(zero_count(), jax.tree.map(jnp.copy, params))
            return self.step(decay, 0.0, None, 0.0).init(params), average

        def update(
            grads: Updates,
            state: optax.OptState,
            params: Params | None = None,
            *,
            value: Scalar | None = None,
            **_: object,
        ) -> tuple[Updates, optax.OptState]:
            inner, (steps, average) = state  # type: ignore[misc]
            norm, count = jnp.sqrt(sum(leaf_squares(grads))), as_float(steps + 1)
            step = self.step(decay, schedule(steps), value, norm)
            updates, inner = step.update(clipped(grads, norm, self.grad_clip), inner, params)
            rate = growing_rate(self.values.average_span_factor, count)
            new = averaged(average, optax.apply_updates(params, updates), rate, count)
            return updates, (inner, AverageState(steps + 1, new))

        return optax.GradientTransformationExtraArgs(init, update)

    def _highest_factor(self) -> jax.Array:
        """A short run may need a high rate for its weights to grow in time. A long one does not."""
        return 1 + jnp.sqrt(700 / jnp.maximum(self.horizon, 700))

    def _direction(self) -> optax.GradientTransformation:
        values = self.values
        moments = (values.beta1, values.beta2, self.epsilon, values.gradient_share)
        soap = scale_by_tiled_soap(
            *moments,
            factor_decay=values.factor_decay,
            tile_size=self.tile_size,
            basis_interval=values.precondition_frequency,
            spread=self.spread,
        )
        return on_matrices(soap, scale_by_qhadam(*moments), jax.tree.map(_fold, self.roles))

    def _slowed(self, updates: Updates, params: Params | None) -> Updates:
        def slowed(update: jax.Array, weights: jax.Array, role: Role) -> jax.Array:
            if (fan_in := role.fold[0] if role.fold else 0) > _NARROW:
                update *= (_NARROW / fan_in) ** self.width_power
            if self.adaptive_rate:
                update = pacing.slowed_if_small(update, weights, role, self.strengths.scale_power)
            return update

        return jax.tree.map(slowed, updates, params, self.roles)
