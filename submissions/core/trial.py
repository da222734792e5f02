"""The host's side of a trial, which stands between the runner and the compiled step."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from . import checkpoint, optional
from .layout import Shardings, layout_of
from .monitor import Monitor
from .settings import Settings, resolve_settings
from .step import Carry, Metrics, jitted
from .step_config import StepConfig, configure
from .workload import Batch, Hyperparameters, ModelState, Params, Workload

if TYPE_CHECKING:
    from .features.diagnostics import Diagnostics
    from .features.echo import Echo
    from .features.evaluation import EvaluationWeights
    from .features.faults import FaultFinder
    from .submission import Submission

SELF_TUNING_BUDGET = 1.5  # Times the workload's `max_allowed_runtime_sec`.


class Trial:
    """It is the second item of the optimizer state, which the runner never saves.

    Its methods take and return what the runner holds, whose state is in the form of `checkpoint`.
    """

    def __init__(
        self,
        submission: Submission[Any],
        workload: Workload,
        hyperparameters: Hyperparameters,
        params: Params,
    ) -> None:
        self._submission, self._workload = submission, workload
        self._hyperparameters, self._deadline = (
            hyperparameters,
            _deadline(workload, hyperparameters),
        )
        self._first_shapes = jax.tree.map(_shape_and_sharding, params)
        self._last_step: int | None = None
        self._use(resolve_settings(submission.settings, hyperparameters, workload, params))

    def _use(self, settings: Settings) -> None:
        layout = layout_of(settings.sharding, self._first_shapes)
        config = configure(self._submission, self._workload, settings, layout)
        self.settings, self.config = settings, jax.device_put(config, layout.replicated)
        self._jitted, self._format = jitted(config), checkpoint.StateFormat(settings, self.config)
        self._monitor = Monitor(self._workload, settings)
        self._flags = jax.device_put((np.False_, np.True_), layout.replicated)
        self._handed: Carry | None = None  # The last step's result, as the runner has it.
        self._training: Carry | None = None  # The same, as the next step takes it.
        self._idle_steps: jax.Array | int = 0  # How many of the next steps have no periodic work.

        features = optional.modules_for(settings, self._submission)
        self.echo: Echo | None = None
        self._evaluation: EvaluationWeights | None = None
        self._diagnostics: Diagnostics | None = None
        if "echo" in features:
            from .features import echo

            self.echo = echo.Echo(settings.echo_limit, settings.echo_buffer)
        if "evaluation" in features:
            from .features import evaluation

            self._evaluation = evaluation.EvaluationWeights(self.config)
        if "diagnostics" in features:
            from .features import diagnostics

            self._diagnostics = diagnostics.Diagnostics(self.config)

    def init(self, params: Params, rng: jax.Array | None = None) -> checkpoint.State:
        """Compiles the initial state, but keeps none, since the runner may restore another."""
        self._rng = rng
        self._first_carry(params, model_state=None)
        return checkpoint.unstarted()

    def start(self, carry: Carry, batch: Batch) -> Carry:
        """Makes a new trial's state. For the roles, the first batch shows the output layers."""
        if self.config.roles is not None:
            from .features.output_layers import with_output_layers

            settings = with_output_layers(
                self.settings, self._workload, carry.params, carry.model_state, batch
            )
            if settings != self.settings:
                echo = self.echo  # It has handed this batch out.
                self._use(settings)
                self.echo = echo
        self._idle_steps = 0
        return self._hand_over(self._first_carry(carry.params, carry.model_state))

    def resume(self, carry: Carry, notes: Mapping[str, Any] | None = None) -> Carry:
        """Takes in a restored state now, as the next step would. `notes` were saved beside it."""
        if checkpoint.is_unstarted(carry.state):
            return carry
        return self._hand_over(self._for_step(carry, notes))

    def next_batch(self, queue: Iterator[Batch], global_step: int) -> Batch:
        """Returns the loader's next batch, or an echoed one."""
        if self.echo is None:
            return next(queue)
        last = self._training and self._training.state["step"]
        return self.echo.next_batch(queue, global_step, lambda: jax.block_until_ready(last))

    def step(
        self, carry: Carry, batch: Batch, rng: jax.Array, global_step: int, seconds: float
    ) -> Carry:
        """Queues one step on the devices, after `seconds` of the time budget, and logs."""
        # A runner that counts only fresh batches gives an echo the number of the step before it.
        is_new_step = not (self._is_echo and global_step == self._last_step)
        self._last_step = global_step
        if is_new_step:
            self._monitor.stop_if_stuck(global_step)
        if checkpoint.is_unstarted(carry.state):
            carry = self.start(carry, batch)
        carry = self._for_step(carry)
        config, monitor = self.config, self._monitor
        if monitor.fault_finder is None:
            shapes = jax.tree.map(jax.typeof, (carry.params, batch, carry.model_state, rng))
            monitor.fault_finder = functools.cache(lambda: _fault_finder(config, shapes))

        if self._diagnostics and is_new_step and monitor.wants_layers(global_step):
            self._diagnostics.keep_weights(carry)
        carry, metrics = self._run_step(carry, batch, rng, seconds)

        is_logged = is_new_step and monitor.wants_row(global_step)
        columns: dict[str, Any] = {}
        if self._diagnostics and is_logged:
            columns |= self._diagnostics.measure(carry, metrics)
        if self.echo:
            self.echo.note(metrics)
            columns |= self.echo.counts
        monitor.record(global_step, metrics, is_logged, columns)
        if self._evaluation:
            self._evaluation.remember(carry.model_state, batch, rng, global_step)
        return self._hand_over(carry)

    def _run_step(
        self, carry: Carry, batch: Batch, rng: jax.Array, seconds: float
    ) -> tuple[Carry, Metrics]:
        budget_used, is_echo = self._budget_used(seconds), self._flags[self._is_echo]
        if self.config.layout.is_on_cpu:
            *carried, metrics = self._jitted.train_step(
                self.config, *carry, batch, rng, budget_used, is_echo
            )
            return Carry(*carried), metrics
        # With two programs, the model is compiled once, and its memory is laid out alike under any
        # optimizer. In one program, XLA may keep activations alive for the sake of the update.
        gradient = self._jitted.compute_gradients(self.config, carry, batch, rng)
        config = self._next_config()  # The device has the gradient to work on meanwhile.
        carry, metrics = self._jitted.apply_gradients(
            config, carry, gradient, batch, rng, budget_used, is_echo
        )
        announced = metrics.idle_steps
        self._idle_steps = max(int(self._idle_steps) - 1, 0) if announced is None else announced
        return carry, metrics

    def _next_config(self) -> StepConfig:
        """On an accelerator, leaves the periodic work out for as long as none is due."""
        if self.config.layout.is_on_cpu:
            return self.config
        return self.config.with_periodic_work("omit" if int(self._idle_steps) else "announce")

    def for_evaluation(self, carry: Carry) -> Carry:
        """Returns what the runner evaluates and saves, once the devices have finished it."""
        if checkpoint.is_unstarted(carry.state):  # The state's shapes wait for the first batch.
            return carry
        self._monitor.flush()
        if self.echo:
            self.echo.pause()
        training, evaluated = self._take_in(carry)
        self._handed = self._training = None  # They would keep a whole copy of the weights alive.
        layout = self.config.layout
        if self._evaluation:
            evaluated = evaluated or self._evaluation.weights(training)
            held = jax.device_put(training.params, layout.for_state(training.params))
            training = training._replace(params=held)
        state, params, model_state = self._format.for_runner(training, evaluated)
        params = jax.device_put(params, layout.for_evaluation())
        return jax.block_until_ready(Carry(state, params, model_state))

    def trace(
        self, params: Params, model_state: ModelState, batch: Batch, rng: jax.Array
    ) -> jax.stages.Traced:
        """Traces the next step as one program. Shapes can stand in for the arrays."""
        config, state, is_echo = self._next_config(), self._format.shapes, self._flags[False]
        return self._jitted.train_step.trace(
            config, state, params, model_state, batch, rng, self._budget_used(0), is_echo
        )

    @property
    def _is_echo(self) -> bool:
        return bool(self.echo and self.echo.is_echo)

    def _budget_used(self, seconds: float) -> np.float32 | None:
        return np.float32(seconds / self._deadline) if self.settings.finish_by_clock else None

    def _first_carry(self, params: Params, model_state: ModelState) -> Carry:
        params = jax.device_put(params, self.config.layout.for_training())
        state = self._jitted.init_state(self.config, params, self._rng)
        return Carry(state, params, jax.device_put(model_state, self.config.layout.replicated))

    def _hand_over(self, training: Carry) -> Carry:
        self._training, self._handed = training, self._format.for_runner(training)
        return self._handed

    def _for_step(self, carry: Carry, notes: Mapping[str, Any] | None = None) -> Carry:
        training, evaluated = self._take_in(carry, notes)
        for leaf in jax.tree.leaves(evaluated and evaluated.params):
            if isinstance(leaf, jax.Array):  # The runner would hold them until the step is over.
                leaf.delete()
        return training

    def _take_in(
        self, carry: Carry, notes: Mapping[str, Any] | None = None
    ) -> tuple[Carry, checkpoint.Weights | None]:
        """Returns what trains, sharded as a step's results are, and any evaluated weights."""
        if self._handed and self._training and all(map(operator.is_, carry, self._handed)):
            return self._training, None
        self._idle_steps = 0
        stored = checkpoint.read(carry, self._format, self._hyperparameters, notes)
        if stored.settings != self.settings:
            self._use(stored.settings)
        (state, params, model_state), evaluated = self._format.from_stored(stored)
        if self.echo and self._monitor.fault_finder is None:  # This process has taken no step yet.
            self.echo.resume(state)
        layout = self.config.layout
        state = jax.device_put(state, layout.for_state(state))
        params = jax.tree.map(_move, params, layout.for_training())
        return Carry(state, params, jax.device_put(model_state, layout.replicated)), evaluated


def _deadline(workload: Workload, hyperparameters: Hyperparameters) -> float:
    """Returns when the schedule must be over for an evaluation to follow it within the budget."""
    # The official runner passes `None` under self-tuning. The shim marks values laid over that.
    is_self_tuning = hyperparameters is None or getattr(type(hyperparameters), "SELF_TUNED", False)
    budget = workload.max_allowed_runtime_sec * (SELF_TUNING_BUDGET if is_self_tuning else 1)
    return budget - min(workload.eval_period_time_sec, budget / 10)


def _fault_finder(config: StepConfig, shapes: Any) -> FaultFinder | None:
    if not optional.is_present("faults"):  # An entry has it only along with the diagnostics.
        return None
    from .features import faults

    return faults.FaultFinder(config, shapes)


def _shape_and_sharding(leaf: jax.Array) -> jax.ShapeDtypeStruct:
    dtype, sharding = jax.dtypes.result_type(leaf), getattr(leaf, "sharding", None)
    return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding)


def _move(leaf: jax.Array, sharding: Shardings) -> jax.Array:
    """Shards an array anew, and frees the old one at once, although the runner still holds it."""
    if not isinstance(leaf, jax.Array) or leaf.sharding.is_equivalent_to(sharding, leaf.ndim):
        return jax.device_put(leaf, sharding)
    moved = jax.device_put(leaf, sharding, may_alias=False)
    leaf.delete()
    return moved
