"""The trial: feeds the compiled step, and takes in what the runner hands back."""

import logging
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from . import saved
from .algorithm import Algorithm
from .diagnostics import copy_of_weights, readings_of
from .echo import Echo
from .evaluation import EvaluationWeights
from .faults import FaultFinder
from .hyperparameters import is_self_tuning
from .layout import layout_of, moved
from .monitor import Monitor
from .programs import Programs
from .resolving import for_batch, for_weights, trial_settings
from .settings import Settings
from .state import Carry, Weights
from .step_config import configure
from .workload import Batch, Hyperparameters, ModelState, Params, Workload

SELF_TUNING_BUDGET = 1.5  # Times the workload's `max_allowed_runtime_sec`.

_LOG = logging.getLogger(__name__)


class Trial:
    """The host's side of one trial. It is the second item of the optimizer state, never saved.

    Its methods take and return what the runner holds, whose state is in the form of `saved`.
    """

    def __init__(
        self,
        algorithm: Algorithm[Any],
        workload: Workload,
        hyperparameters: Hyperparameters,
        params: Params,
    ) -> None:
        self._asked = saved.Asked(algorithm, workload, hyperparameters)
        self._deadline = _deadline(workload, is_self_tuning(hyperparameters))
        settings = trial_settings(algorithm, workload, hyperparameters)
        self._layout = layout_of(settings.sharding, params)
        self._truths = jax.device_put((np.False_, np.True_), self._layout.replicated)
        self._use(for_weights(settings, workload, params))
        self._batches = {"fresh_batches": 0, "echoed_batches": 0}
        self._last_step: int | None = None

    def _use(self, settings: Settings) -> None:
        algorithm, workload, _ = self._asked
        layout = self._layout.in_mode(settings.sharding)
        config = configure(algorithm, workload, settings, layout)
        self.settings, self.config = settings, jax.device_put(config, layout.replicated)
        self._programs, self._form = Programs(self.config), saved.Form(settings, self.config)
        self._monitor = Monitor(workload, settings, layout.paths)
        self._evaluation = EvaluationWeights(self.config)
        self.echo = Echo(settings.echo_limit, settings.echo_buffer) if settings.echo_limit else None
        self._handed: Carry | None = None  # The last step's result, as the runner has it.
        self._training: Carry | None = None

    def init(self, params: Params, rng: jax.Array | None = None) -> saved.State:
        """Compiles the initial state, but keeps none, since the runner may restore another."""
        self._rng = rng
        self._started(params, None)
        return saved.unstarted()

    def start(self, carry: Carry, batch: Batch) -> Carry:
        """Completes a new trial's settings from its first batch, and then makes its state."""
        settings = for_batch(self.settings, self._asked.workload, *carry[1:], batch)
        if settings != self.settings:
            echo = self.echo  # It has handed this batch out.
            self._use(settings)
            self.echo = echo
        self._programs.forget()
        return self._hand_over(self._started(*carry[1:]))

    def resume(self, carry: Carry, notes: Mapping[str, Any] | None = None) -> Carry:
        """Takes in a state now, as the next step would. `notes` were saved beside it."""
        if saved.is_unstarted(carry.state):
            return carry
        return self._hand_over(self._for_step(carry, notes))

    def next_batch(self, queue: Iterator[Batch], global_step: int) -> Batch:
        if self.echo is None:
            return next(queue)
        last = self._training and self._training.state["step"]
        return self.echo.next_batch(queue, global_step, lambda: jax.block_until_ready(last))

    def step(
        self, carry: Carry, batch: Batch, rng: jax.Array, global_step: int, seconds: float
    ) -> Carry:
        # A runner that counts only fresh batches gives an echo the number of the step before it.
        is_echo = bool(self.echo and self.echo.is_repeat)
        is_counted = not (is_echo and global_step == self._last_step)
        self._last_step = global_step
        if is_counted:
            self._monitor.stop_if_stuck(global_step)
        if saved.is_unstarted(carry.state):
            carry = self.start(carry, batch)
        carry = self._for_step(carry)
        if self._monitor.fault_of is None:
            self._monitor.fault_of = FaultFinder(self.config, carry, batch, rng).fault
        monitor, before = self._monitor, None
        if is_counted and monitor.wants_layers(global_step):
            before = copy_of_weights(carry.params, carry.state["remainder"])
        carry, metrics = self._programs.step(carry, batch, rng, *self._from_host(seconds))
        is_logged = is_counted and monitor.wants_row(global_step)
        readings = readings_of(self.config, before, carry) if is_logged else None
        self._batches["echoed_batches" if is_echo else "fresh_batches"] += 1
        monitor.record(global_step, metrics, readings, dict(self._batches) if self.echo else None)
        if self.echo:
            self.echo.note(metrics)
        self._evaluation.remember(carry.model_state, batch, rng, global_step)
        return self._hand_over(carry)

    def for_evaluation(self, carry: Carry) -> Carry:
        if saved.is_unstarted(carry.state):  # The state's shapes wait for the first batch.
            return carry
        self._monitor.flush()
        if self.echo:
            self.echo.pause()
        training, evaluated = self._taken(carry)
        self._handed = self._training = None  # They would keep a whole copy of the weights alive.
        layout = self.config.layout
        evaluated = evaluated or self._evaluation.weights(self.config, training)
        if evaluated:
            held = jax.device_put(training.params, layout.for_state(training.params))
            training = training._replace(params=held)
        state, params, model_state = self._form.for_runner(training, evaluated)
        params = jax.device_put(params, layout.for_evaluation())
        return jax.block_until_ready(Carry(state, params, model_state))

    def trace(
        self, params: Params, model_state: ModelState, batch: Batch, rng: jax.Array
    ) -> jax.stages.Traced:
        """Traces the next step as one program. Shapes can stand in for the arrays."""
        arguments = self._form.shapes, params, model_state, batch, rng, *self._from_host(0)
        return self._programs.jitted.train_step.trace(self._programs.next_config(), *arguments)

    def _from_host(self, seconds: float) -> tuple[np.float32 | None, jax.Array]:
        """The step's `budget_used` and `is_repeat`."""
        used = np.float32(seconds / self._deadline) if self.settings.finish_by_clock else None
        return used, self._truths[bool(self.echo and self.echo.is_repeat)]

    def _hand_over(self, training: Carry) -> Carry:
        self._training, self._handed = training, self._form.for_runner(training)
        return self._handed

    def _for_step(self, carry: Carry, notes: Mapping[str, Any] | None = None) -> Carry:
        training, evaluated = self._taken(carry, notes)
        for leaf in jax.tree.leaves(evaluated and evaluated.params):
            if isinstance(leaf, jax.Array):  # The runner would hold them until the step is over.
                leaf.delete()
        return training

    def _taken(
        self, carry: Carry, notes: Mapping[str, Any] | None = None
    ) -> tuple[Carry, Weights | None]:
        """Returns what trains, laid out as a step's results are, and any other weights in use."""
        if self._handed and self._training and all(map(operator.is_, carry, self._handed)):
            return self._training, None
        self._programs.forget()
        stored = saved.read(carry, self._asked, self._form, notes)
        if stored.settings != self.settings:
            self._use(stored.settings)
        (state, params, model_state), evaluated = self._form.filled(stored)
        if self.echo and self._monitor.fault_of is None:  # Before any step.
            echoed, taken = int(state["repeats"]), int(state["step"]) + int(state["skipped"])
            self._batches = {"fresh_batches": taken - echoed, "echoed_batches": echoed}
            if echoed:
                _LOG.warning("The examples for echoes are not saved, so their buffer starts empty.")
        layout = self.config.layout
        state = jax.device_put(state, layout.for_state(state))
        model_state = jax.device_put(model_state, layout.replicated)
        return Carry(state, moved(params, layout.for_training()), model_state), evaluated

    def _started(self, params: Params, model_state: ModelState) -> Carry:
        layout = self.config.layout
        params = jax.device_put(params, layout.for_training())
        state = self._programs.jitted.init_state(self.config, params, self._rng)
        return Carry(state, params, jax.device_put(model_state, layout.replicated))


def _deadline(workload: Workload, self_tuning: bool) -> float:
    """Returns when the decay must be over for an evaluation to follow it within the budget."""
    budget = workload.max_allowed_runtime_sec * (SELF_TUNING_BUDGET if self_tuning else 1)
    return budget - min(workload.eval_period_time_sec, budget / 10)
