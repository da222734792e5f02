"""The host's side of one trial. It is the second item of the optimizer state, never saved."""

import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .compiled import compile_program
from .harness import Tree, Workload
from .hyperparameters import read_settings
from .layout import layout_of
from .monitor import Monitor
from .program import Algorithm, split
from .statistics import RecentBatches, has_statistics
from .step import State, own_buffers
from .timeline import deadline_of, horizon_of

_LOG = logging.getLogger(__name__)
_PASSED_TO_WORKLOAD = ("dropout_rate", "label_smoothing")

Carry = tuple[State, Tree, Tree]  # The optimizer's state, the parameters and the model's state.


class Trial:
    """Feeds the compiled step, and takes in what the runner hands back after a resume.

    The runner saves the weights that it evaluates, and passes them to the next step. Where those
    are not the training weights, the latter wait in the state, under "held", and "evaluating" says
    so. They come back untouched, so evaluating changes nothing.
    """

    def __init__(self, algorithm: Algorithm[Any], workload: Workload, hyperparameters: Any) -> None:
        given = read_settings(algorithm.settings, hyperparameters)
        self.settings = settings = given.for_horizon(horizon_of(given, workload))
        self_tuning = hyperparameters is None
        self._definition = (algorithm, workload, settings)
        self._deadline = deadline_of(workload, self_tuning) if settings.finish_by_clock else None
        self._monitor = Monitor(workload, settings.max_consecutive_skips)
        self._swaps = algorithm.eval_params is not None or settings.weight_average != "none"
        self._batches: RecentBatches | None = None
        self._returned: Carry | None = None
        self._evaluating = False
        self._regroup = False  # Whether the next step's weights are laid out for something else.

    def _select_program(self, static: tuple[str, ...]) -> None:
        self.program, numbers = split(*self._definition, self._layout, static)
        with jax.ensure_compile_time_eval():  # `init` may be traced, and these outlive it.
            self.numbers = jax.device_put(numbers, self._layout.whole)
        self._compiled = compile_program(self.program, self._structure, len(numbers))

    def init(self, params: Tree, model_state: Tree) -> State:
        """The first call on every trial, a resumed one included."""
        self._layout = layout_of(self.settings.sharding, params)
        self._structure = jax.tree.structure(params)
        self._select_program(static=())
        weights = self._for_training(params, model_state)
        state = self._compiled.init_state(self.numbers, weights[0])
        if self._swaps:
            self._batches = RecentBatches() if has_statistics(model_state) else None
            state["swap"] = self._swap(False, *own_buffers(weights))
        return state

    def step(self, carry: Carry, batch: Tree, rng: Any, global_step: int, seconds: float) -> Carry:
        self._monitor.stop_if_stuck(global_step)
        state, *weights = self._adopt(carry)
        state, swap = _without_swap(state)
        if self._evaluating:
            held = swap["held"]
            swap, weights = self._swap(False, *weights), [held["params"], held["model_state"]]
        if self._regroup:
            weights, self._regroup = list(self._for_training(*weights)), False
        state, params, model_state, metrics = self._call(
            lambda step: step(self.numbers, state, *weights, batch, rng, self._budget_used(seconds))
        )
        self._evaluating = False
        self._monitor.record(global_step, metrics)
        if self._batches is not None:
            self._batches.offer(batch, rng, global_step)
        self._returned = ({**state, "swap": swap} if swap else state, params, model_state)
        return self._returned

    def for_evaluation(self, carry: Carry) -> Carry:
        self._monitor.flush()
        self._returned = state, *weights = self._adopt(carry)
        if self._swaps and not self._evaluating:
            state = _without_swap(state)[0]
            params, model_state = self._compiled.evaluation_weights(self.numbers, state, *weights)
            count = jax.device_put(np.int32(0), self._layout.whole)
            for batch, rng in self._batches.take() if self._batches else ():
                model_state, count = self._compiled.add_statistics(
                    self.numbers, params, model_state, batch, rng, count
                )
            self._returned = ({**state, "swap": self._swap(True, *weights)}, params, model_state)
            self._evaluating = True
        elif not self._layout.is_whole:
            params = jax.device_put(weights[0], self._layout.for_evaluation(weights[0]))
            self._returned = (state, params, weights[1])
        self._regroup = not self._layout.is_whole
        return self._returned

    def trace(self, carry: Tree, batch: Tree, rng: Any) -> Any:
        """Traces the step without running it, for inspection. Shapes can stand in for arrays."""
        arguments = (_without_swap(carry[0])[0], *carry[1:], batch, rng, self._budget_used(0))
        return self._call(lambda step: step.trace(self.numbers, *arguments))

    def _budget_used(self, seconds: float) -> np.float32 | None:
        return None if self._deadline is None else np.float32(seconds / self._deadline)

    def _call(self, use: Callable[[Any], Any]) -> Any:
        try:
            return use(self._compiled.train_step)
        except jax.errors.ConcretizationTypeError:
            if "label_smoothing" not in self.program.traced:
                raise
        # Tracing failed, so nothing has been donated yet.
        self._select_program(static=_PASSED_TO_WORKLOAD)
        result = use(self._compiled.train_step)
        _LOG.info("The workload branches on dropout or smoothing; each value compiles anew.")
        return result

    def _adopt(self, carry: Carry) -> Carry:
        """Lays out arrays that did not come from our last call as the step's own outputs are.

        The first step would otherwise compile for one layout and the second for another.
        """
        if self._returned and all(a is b for a, b in zip(carry, self._returned, strict=True)):
            return carry
        # Each official resume stacks a copy for each device onto every leaf; a scalar shows it.
        if extra_axes := np.ndim(carry[0]["step"]):
            carry = jax.tree.map(lambda leaf: leaf[(0,) * extra_axes], carry)
        self._evaluating = self._swaps and bool(carry[0]["swap"]["evaluating"])
        self._regroup = not self._layout.is_whole
        return self._place(carry[0]), *self._for_training(*carry[1:])

    def _for_training(self, params: Tree, model_state: Tree) -> tuple[Tree, Tree]:
        places = self._layout.for_training(params), self._layout.whole
        return jax.device_put((params, model_state), places)

    def _place(self, state: State) -> State:
        layout = self._layout
        return jax.device_put(state, layout.whole if layout.is_whole else layout.for_state(state))

    def _swap(self, evaluating: bool, params: Tree, model_state: Tree) -> State:
        """Between evaluations "held" only keeps the state's shape; its values are never read."""
        held = {"params": params, "model_state": model_state}
        return self._place({"evaluating": np.bool_(evaluating), "held": held})


def _without_swap(state: State) -> tuple[State, Any]:
    rest = dict(state)
    return rest, rest.pop("swap", None)
