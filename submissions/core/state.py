"""The step: the state that it carries, and the metrics that it reports."""

from typing import NamedTuple, NotRequired, TypedDict

import jax
import numpy as np
import optax

from .workload import ModelState, Params


class Weights(TypedDict):
    params: Params
    model_state: ModelState


class Swap(TypedDict):
    """Holds the training weights while the runner has others to evaluate."""

    evaluating: jax.Array
    held: Weights


class TrainState(TypedDict):
    """Everything that a checkpoint needs besides the weights.

    It is a plain dict, and a feature that is off adds no key. The official runner restores a
    checkpoint only into a state with the very same keys, so older checkpoints depend on this.
    """

    step: jax.Array  # The updates applied so far. It drives the schedule.
    skipped: jax.Array
    consecutive_skips: jax.Array
    optimizer: optax.OptState
    loss_scale: NotRequired[dict[str, jax.Array]]
    fp8: NotRequired[dict[str, jax.Array]]
    average: NotRequired[Params]
    remainder: NotRequired[Params]  # What rounding took off the half-precision weights.
    repeats: NotRequired[jax.Array]  # How many of the updates were on repeated batches.
    swap: NotRequired[Swap]  # `EvaluationWeights` adds it outside the step, which never sees it.


class Carry(NamedTuple):
    """What the runner keeps from one call to the next."""

    state: TrainState
    params: Params
    model_state: ModelState


class Metrics(NamedTuple):
    """What a step reports. The numbers leave the device as one vector, which saves dispatch time.

    Attributes:
        vector: The values that `read` names.
        grad_squares: The squared norm of each parameter's gradient.
        bad_updates: Whether each parameter's update was not finite, if that was checked.
        idle_steps: How many of the next steps have no periodic work, if the step was asked.
    """

    vector: jax.Array
    grad_squares: jax.Array | None = None
    bad_updates: jax.Array | None = None
    idle_steps: jax.Array | None = None

    def is_ready(self) -> bool:
        """Returns whether `read` would return without waiting."""
        return self.vector.is_ready()  # type: ignore[attr-defined]  # JAX's stubs lack it.

    def read(self) -> dict[str, float]:
        """Waits for the step, and returns its numbers by name.

        `loss_scale` is there only if the loss is scaled.
        """
        names = "loss", "grad_norm", "learning_rate", "skipped_steps", "consecutive_skips"
        return dict(zip((*names, "loss_scale"), np.asarray(self.vector).tolist(), strict=False))
