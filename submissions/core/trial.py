"""The trial: feeds the compiled step, and takes in what the runner hands back."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from .algorithm import Algorithm
from .diagnostics import copy_of_weights, readings_of
from .echo import Echo
from .evaluation import EvaluationWeights
from .faults import FaultFinder
from .fields import HyperparameterError, fields_of
from .hyperparameters import is_self_tuning
from .layout import layout_of
from .monitor import Monitor
from .random_keys import RandomKeys
from .settings import Settings
from .state import Carry, Metrics, TrainState
from .step import jitted
from .step_config import CONCRETIZATION_ERRORS, StepConfig, configure, is_from_optax, trial_settings
from .workload import Batch, Hyperparameters, ModelState, Params, Workload

T = TypeVar("T")

SELF_TUNING_BUDGET = 1.5  # Times the workload's `max_allowed_runtime_sec`.

_LOG = logging.getLogger(__name__)
_PASSED_TO_WORKLOAD = ("dropout_rate", "label_smoothing")
_TRACING_ERRORS = (*CONCRETIZATION_ERRORS, jax.errors.UnexpectedTracerError)


class Trial:
    """The host's side of one trial. It is the second item of the optimizer state, never saved."""

    def __init__(
        self,
        algorithm: Algorithm[Any],
        workload: Workload,
        hyperparameters: Hyperparameters,
        params: Params,
        model_state: ModelState,
    ) -> None:
        self.settings = settings = trial_settings(algorithm, workload, hyperparameters)
        layout = layout_of(settings.sharding, params)
        config = configure(algorithm, workload, settings, layout)
        self._use(config if layout.is_on_cpu else config.with_periodic_work("announce"))
        self._deadline = _deadline(workload, is_self_tuning(hyperparameters))
        self._monitor = Monitor(workload, settings, layout.paths)
        self._evaluation = EvaluationWeights(config, model_state)
        self._last_result: Carry | None = None
        self._echo = _echo_of(settings)

    def init(
        self, params: Params, model_state: ModelState, rng: jax.Array | None = None
    ) -> TrainState:
        """Returns the initial state. The runner asks for it on a resume too."""
        params = jax.device_put(params, self.config.layout.for_training())
        state = self._traced(lambda: self._jitted.init_state(self.config, params, rng))
        self._keys = RandomKeys(state)
        self._shapes = {path: (x.shape, x.dtype) for path, x in jax.tree.leaves_with_path(state)}
        carry = Carry(self._keys.as_data(state), params, model_state)
        return self._evaluation.for_runner(carry).state

    def next_batch(self, queue: Iterator[Batch], global_step: int) -> Batch:
        if self._echo is None:
            return next(queue)
        last = self._last_result and self._last_result.state["step"]
        return self._echo.next_batch(queue, global_step, lambda: jax.block_until_ready(last))

    def step(
        self, carry: Carry, batch: Batch, rng: jax.Array, global_step: int, seconds: float
    ) -> Carry:
        monitor, before = self._monitor, None
        monitor.stop_if_stuck(global_step)
        carry = self._for_step(carry)
        if monitor.fault_of is None:
            monitor.fault_of = FaultFinder(self.config, carry, batch, rng).fault
        if monitor.wants_layers(global_step):
            before = copy_of_weights(carry.params, carry.state.get("remainder"))
        arguments = (*carry, batch, rng, *self._from_host(seconds))
        *result, metrics = self._traced(
            lambda: self._jitted.train_step(self._lookahead.config(), *arguments)
        )
        carry, is_logged = Carry(*result), monitor.wants_row(global_step)
        self._lookahead.note(metrics)
        readings = readings_of(self.config, before, carry) if is_logged else None
        monitor.record(global_step, metrics, readings)
        self._evaluation.remember(batch, rng, global_step)
        self._last_result = self._evaluation.for_runner(carry)
        return self._last_result

    def for_evaluation(self, carry: Carry) -> Carry:
        self._monitor.flush()
        if self._echo:
            self._echo.pause()
        if not self._is_last_result(carry):
            carry = self._placed(self._restored(carry))
        self._last_result = None  # It would keep a whole copy of the weights alive.
        carry = self._evaluation.swap_in(self.config, carry)
        params = jax.device_put(carry.params, self.config.layout.for_evaluation())
        state = self._keys.as_data(carry.state)
        return jax.block_until_ready(Carry(state, params, carry.model_state))

    def trace(self, carry: Carry, batch: Batch, rng: jax.Array) -> jax.stages.Traced:
        """Traces the next step without running it. Shapes can stand in for the arrays."""
        carry = Carry(jax.eval_shape(self._keys.as_keys, carry[0]), *carry[1:])
        arguments = (*self._evaluation.for_step(carry), batch, rng, *self._from_host(0))
        return self._traced(
            lambda: self._jitted.train_step.trace(self._lookahead.config(), *arguments)
        )

    def _traced(self, call: Callable[[], T]) -> T:
        while True:
            try:
                return call()
            except _TRACING_ERRORS as error:  # Tracing failed, so nothing has been donated yet.
                self._fall_back(error)

    def _use(self, config: StepConfig) -> None:
        with jax.ensure_compile_time_eval():
            self.config = jax.device_put(config, config.layout.replicated)
        self._jitted, self._lookahead = jitted(config), _Lookahead(self.config)

    def _fall_back(self, error: Exception) -> None:
        """Moves to a config that asks less of the code that failed to trace, or raises again."""
        config = self.config
        if isinstance(error, jax.errors.UnexpectedTracerError):
            if config.periodic_work == "branch":
                raise error
            _LOG.warning("The optimizer nests its periodic work, so the host waits at each step.")
            self._use(config.with_periodic_work("branch"))
        elif is_from_optax(error) and config.traced_names:
            _LOG.info("Optax branches on a setting, so each value compiles anew.")
            self._use_static(fields_of(type(self.settings)))
        elif "label_smoothing" in config.traced_names:
            _LOG.info("The workload branches on dropout or smoothing; each value compiles anew.")
            self._use_static(_PASSED_TO_WORKLOAD)
        else:
            raise error

    def _use_static(self, names: Collection[str]) -> None:
        old = self.config
        new = configure(old.algorithm, old.workload, self.settings, old.layout, names)
        self._use(new.with_periodic_work(old.periodic_work))

    def _from_host(self, seconds: float) -> tuple[np.float32 | None, np.bool_ | None]:
        """The step's `budget_used` and `is_repeat`."""
        used = np.float32(seconds / self._deadline) if self.settings.finish_by_clock else None
        return used, None if self._echo is None else np.bool_(self._echo.is_repeat)

    def _is_last_result(self, carry: Carry) -> bool:
        last = self._last_result
        return last is not None and all(a is b for a, b in zip(carry, last, strict=True))

    def _for_step(self, carry: Carry) -> Carry:
        """Accepts a step's result, an evaluation's, a fresh state or a restored one."""
        if self._is_last_result(carry):
            return self._evaluation.for_step(carry)
        self._lookahead.forget()
        training = self._evaluation.swap_out(self._restored(carry))
        training = training._replace(state=self._keys.as_keys(training.state))
        return self._placed(self._evaluation.for_step(training))

    def _restored(self, carry: Carry) -> Carry:
        """Where an older release had an empty state, the official runner hands back `{}`."""

        def filled(path: jax.tree_util.KeyPath, leaf: object) -> object:
            is_gap = is_empty(leaf) and path in self._shapes
            return np.zeros(*self._shapes[path]) if is_gap else leaf

        def is_empty(node: object) -> bool:
            return isinstance(node, dict) and not node

        carry = _without_device_axes(carry)
        return carry._replace(state=jax.tree.map_with_path(filled, carry.state, is_leaf=is_empty))

    def _placed(self, carry: Carry) -> Carry:
        """Lays arrays out as the step's own results are, so that the step compiles only once."""
        layout = self.config.layout
        places = layout.for_state(carry.state), layout.for_training(), layout.replicated
        return Carry(*jax.device_put(tuple(carry), places))


@dataclasses.dataclass
class _Lookahead:
    """Chooses, for each step, between the program with the periodic work and the one without.

    An accelerator sends a branch's condition to the host, which has to wait for it. So the program
    with the branch announces how many steps will not need it, and those run without. Skipped steps
    only delay the work, so the result is always that of the program with the branch.
    """

    with_branch: StepConfig
    announced: jax.Array | None = None
    idle_steps: int = 0

    def config(self) -> StepConfig:
        if self.announced is not None:
            self.idle_steps, self.announced = int(self.announced), None
        return self.with_branch.with_periodic_work("omit") if self.idle_steps else self.with_branch

    def note(self, metrics: Metrics) -> None:
        self.announced, self.idle_steps = metrics.idle_steps, max(self.idle_steps - 1, 0)

    def forget(self) -> None:
        self.announced, self.idle_steps = None, 0


def _echo_of(settings: Settings) -> Echo | None:
    if settings.echo_limit and jax.process_count() > 1:
        raise HyperparameterError(
            "echo_limit needs a job of one process, since each process would time its own loader "
            "and their schedules would part. Remove that key."
        )
    return Echo(settings.echo_limit, settings.echo_buffer) if settings.echo_limit else None


def _deadline(workload: Workload, self_tuning: bool) -> float:
    """Returns when the decay must be over for an evaluation to follow it within the budget."""
    budget = workload.max_allowed_runtime_sec * (SELF_TUNING_BUDGET if self_tuning else 1)
    return budget - min(workload.eval_period_time_sec, budget / 10)


def _without_device_axes(carry: Carry) -> Carry:
    """Each official resume stacks a copy for each device onto every leaf. A scalar shows it."""
    extra_axes = np.ndim(carry.state["step"])
    return jax.tree.map(lambda leaf: leaf[(0,) * extra_axes], carry) if extra_axes else carry
