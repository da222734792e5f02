"""Estimates, from a trace, what a submission's update adds to a step on the official machine."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval

from submissions import _jax_versions
from submissions.core import train_step
from submissions.core.features.matrix_work import PeriodicWork
from submissions.core.step import releasable

from ..runner.plan.loading import LoadedSubmission, load_submission
from ..runner.plan.search_space import Configuration
from . import a100
from .counter import Totals, Value, value_like
from .facts import Facts
from .memory import Memory, OfficialTrial, memory_of, official_trial
from .stand_in import empty_batch
from .tracer import CostTracer

BASELINE = "nadamw"
# The consecutive steps that are simulated, from the middle of the run. Most short intervals divide
# this number.
_STEPS = 8400


@dataclasses.dataclass(frozen=True)
class Update:
    """An update is all that a step does besides the model's forward and backward pass."""

    totals: Totals
    scratch_bytes: float
    passes: int  # The forward and backward passes over the batch.
    stalls: float  # The fraction of the steps in which the host waits for the device.
    steps: np.ndarray  # The counts of updates that were looked at.
    due: np.ndarray  # For each of those, whether the next update does periodic work.


@dataclasses.dataclass(frozen=True)
class Estimate:
    """An estimate holds a submission's memory and added time on one official workload."""

    facts: Facts
    batch_size: int
    memory: Memory
    update: Update
    added_seconds: float  # Over the baseline's step, which has an update of its own.

    @property
    def added_fraction(self) -> float:
        """Returns the added time as a fraction of the baseline's step."""
        return self.added_seconds / self.facts.step_seconds


def estimate(
    submission: LoadedSubmission, configuration: Configuration | None, facts: Facts
) -> Estimate:
    """Estimates a submission's memory and added time on one official workload."""
    trial = official_trial(submission, configuration, facts)
    update = traced_update(trial)
    lost_steps = update.passes - 1 + a100.STALL_FRACTION * update.stalls
    added = update.totals.seconds - _baseline_seconds(facts) + lost_steps * facts.step_seconds
    memory = memory_of(trial, update.passes, update.scratch_bytes)
    return Estimate(facts, trial.batch_size, memory, update, added)


@functools.cache
def _baseline_seconds(facts: Facts) -> float:
    return traced_update(official_trial(load_submission(BASELINE), None, facts)).totals.seconds


def is_counter(leaf: jax.Array) -> bool:
    """Returns whether a leaf of the state is an integer scalar, and so taken for a step count."""
    return leaf.shape == () and jnp.issubdtype(leaf.dtype, jnp.integer)


def traced_update(trial: OfficialTrial) -> Update:
    """Returns the mean cost of an update, over the steps with and without periodic work."""
    steps = int(trial.config.phases.total) // 2 + np.arange(_STEPS)
    trial.workload.passes = 0
    with_branch = _TracedStep(trial, "announce", steps)
    passes = trial.workload.passes
    tracer, last_result = with_branch.count_cost(np.ones(_STEPS, bool))
    tracers = [tracer]
    if with_branch.announces and last_result.by_step:
        idle_steps = np.asarray(last_result.by_step())
        runs = np.zeros(_STEPS, bool)
        step = 0
        while step < _STEPS:
            runs[step] = True
            step = step + 1 + int(idle_steps[step])
        tracers = [
            with_branch.count_cost(runs)[0],
            _TracedStep(trial, "omit", steps).count_cost(~runs)[0],
        ]
    return Update(
        totals=sum((tracer.counter.totals for tracer in tracers), Totals()),
        scratch_bytes=max(tracer.counter.peak_scratch_bytes() for tracer in tracers),
        passes=passes,
        stalls=sum(float(tracer.waits.mean()) for tracer in tracers),
        steps=steps,
        due=np.any([tracer.due for tracer in tracers], axis=0),
    )


class _TracedStep:
    """One trace of the step, without the operations whose results nothing uses."""

    def __init__(
        self, trial: OfficialTrial, periodic_work: PeriodicWork, steps: np.ndarray
    ) -> None:
        config = trial.config.with_periodic_work(periodic_work)
        layout = trial.config.layout
        carry = (trial.state, trial.workload.shapes)
        key = np.zeros(2, np.uint32)
        trace = jax.make_jaxpr(releasable(train_step), return_shape=True)
        closed, (*_, metrics) = trace(config, *carry, None, empty_batch(trial.batch_size), key)
        jaxpr, self._constants = _jax_versions.open_jaxpr(closed)
        self._jaxpr, _ = partial_eval.dce_jaxpr(
            jaxpr, [True] * len(jaxpr.outvars), instantiate=True
        )
        places = jax.tree.leaves((layout.for_state(trial.state), layout.for_training()))
        self._carried = list(zip(jax.tree.leaves(carry), places, strict=True))
        self._traced_values, self._steps = config.traced_values, steps
        self.announces = metrics.idle_steps is not None

    def count_cost(self, runs: np.ndarray) -> tuple[CostTracer, Value]:
        """Counts the cost for the steps in `runs`, and returns the tracer and the last output.

        That output is the number of idle steps, if the optimizer announces its periodic work.
        """
        tracer = CostTracer(runs)
        inputs = [value_like(_jax_versions.array_type(variable)) for variable in self._jaxpr.invars]
        inputs[0].by_step = tracer.constant_by_step(self._traced_values)
        for number, (leaf, place) in enumerate(self._carried, 1):
            inputs[number] = tracer.counter.store(value_like(leaf, place), 0, is_scratch=False)
            if is_counter(leaf):
                inputs[number].by_step = functools.partial(jnp.asarray, self._steps, leaf.dtype)
        results = tracer.jaxpr_with_constants(self._jaxpr, self._constants, inputs)
        for result, (leaf, place) in zip(results, self._carried, strict=False):
            for buffer, _ in tracer.counter.stored(tracer.resharded(result, leaf, place)).reads:
                buffer.is_scratch = False
        return tracer, results[-1]
