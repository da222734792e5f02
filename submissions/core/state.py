"""The step: the state that it carries, and the metrics that it reports."""

from typing import NamedTuple, TypedDict

import jax
import numpy as np
import optax

from .workload import ModelState, Params


class Weights(NamedTuple):
    params: Params
    model_state: ModelState


class Scales(TypedDict):
    """What low precision keeps from step to step. Each is empty unless it is in use."""

    loss_scale: dict[str, jax.Array]
    fp8: dict[str, jax.Array]


class TrainState(Scales):
    """Everything that a run needs besides the weights. What is not in use has no leaves."""

    step: jax.Array  # The updates applied so far. It drives the schedule.
    skipped: jax.Array
    consecutive_skips: jax.Array
    repeats: jax.Array  # How many of the updates were on repeated batches.
    optimizer: optax.OptState
    average: Params | None
    remainder: Params | None  # What rounding took off the half-precision weights.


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
