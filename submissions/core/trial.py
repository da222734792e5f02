"""The host's side of one trial. It is the second item of the optimizer state, never saved."""

import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .. import sharding
from .harness import Tree, Workload
from .monitor import Monitor
from .program import Algorithm, split
from .settings import Settings
from .step import State, compile_program

_LOG = logging.getLogger(__name__)
_PASSED_TO_WORKLOAD = ("dropout_rate", "label_smoothing")

Carry = tuple[State, Tree, Tree]  # The optimizer's state, the parameters and the model's state.


class Trial:
    """Feeds the compiled step, and takes in what the runner hands back after a resume."""

    def __init__(self, algorithm: Algorithm[Any], workload: Workload, settings: Settings) -> None:
        self._definition = (algorithm, workload, settings)
        self._monitor = Monitor(workload, settings.max_consecutive_skips)
        self._returned: Carry | None = None
        self._select_program(static=())

    def _select_program(self, static: tuple[str, ...]) -> None:
        self.program, numbers = split(*self._definition, static)
        self.numbers = jax.device_put(numbers, sharding.replicated())
        self.compiled = compile_program(self.program)

    def init(self, params: Tree, model_state: Tree) -> State:
        return self.compiled.init_state(self.numbers, jax.device_put(params, sharding.replicated()))

    def step(self, carry: Carry, batch: Tree, rng: jax.Array, global_step: int) -> Carry:
        self._monitor.stop_if_stuck(global_step)
        carry = self._adopt(carry)
        result = self._call(lambda step: step(self.numbers, *carry, batch, rng))
        self._monitor.record(global_step, result[3])
        self._returned = carry = result[:3]
        return carry

    def trace(self, carry: Tree, batch: Tree, rng: jax.Array) -> Any:
        """Traces the step without running it, for inspection. Shapes can stand in for arrays."""
        return self._call(lambda step: step.trace(self.numbers, *carry, batch, rng))

    def _call(self, use: Callable[[Any], Any]) -> Any:
        try:
            return use(self.compiled.train_step)
        except jax.errors.ConcretizationTypeError:
            if "label_smoothing" not in self.program.traced:
                raise
        # Tracing failed, so nothing has been donated yet.
        self._select_program(static=_PASSED_TO_WORKLOAD)
        result = use(self.compiled.train_step)
        _LOG.info("The workload branches on dropout or smoothing; each value compiles anew.")
        return result

    def for_evaluation(self, carry: Carry) -> Carry:
        self._monitor.flush()
        self._returned = carry = self._adopt(carry)
        return carry

    def _adopt(self, carry: Carry) -> Carry:
        """Lays out arrays that did not come from our last call as the step's own outputs are.

        The first step would otherwise compile for one layout and the second for another.
        """
        if self._returned and all(a is b for a, b in zip(carry, self._returned, strict=True)):
            return carry
        # Each official resume stacks a copy for each device onto every leaf; a scalar shows it.
        if extra_axes := np.ndim(carry[0]["step"]):
            carry = jax.tree.map(lambda leaf: leaf[(0,) * extra_axes], carry)
        return jax.device_put(carry, sharding.replicated())
