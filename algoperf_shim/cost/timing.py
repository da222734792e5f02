"""Times a submission's update at an official workload's shapes, on the devices at hand."""

import dataclasses
import os
import statistics
import time

import jax
import numpy as np

from submissions.core.step import Carry
from submissions.core.trial import Trial

from ..runner.plan.loading import LoadedSubmission, load_submission
from ..runner.plan.search_space import Configuration, as_namedtuple
from .estimate import BASELINE, Estimate, estimate, is_counter
from .facts import DEVICES
from .stand_in import StandIn, empty_batch

_WARM_UP_STEPS = 3  # An accelerator compiles a second program in these, without periodic work.
_TIMED_STEPS = 10


@dataclasses.dataclass(frozen=True)
class Measurement:
    """A measurement holds the mean seconds of an update, for a submission and for the baseline."""

    seconds: float
    baseline_seconds: float


def measure(
    submission: LoadedSubmission, configuration: Configuration | None, found: Estimate
) -> Measurement | None:
    """Times a submission's update and the baseline's, or returns `None` if memory is short."""
    if jax.default_backend() == "cpu" and _needed_bytes(found) > _host_bytes():
        return None
    try:
        baseline = load_submission(BASELINE)
        return Measurement(
            update_seconds(submission, configuration, found),
            update_seconds(baseline, None, estimate(baseline, None, found.facts)),
        )
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None


def update_seconds(
    submission: LoadedSubmission, configuration: Configuration | None, found: Estimate
) -> float:
    """Returns the measured mean time of an update, with periodic work counted by its frequency."""
    update = found.update
    timer = _Timer(submission, configuration, found)
    # The first step that is due, and the first that follows one and is not.
    due = update.steps[update.due][:1]
    seconds = timer.plain_seconds(update.steps[np.argmax(~update.due & np.roll(update.due, 1))])
    if len(due):
        extra = statistics.median(timer.seconds_at(due[0]) for _ in range(3)) - seconds
        seconds += max(extra, 0) * float(update.due.mean())
    return seconds


def _needed_bytes(found: Estimate) -> float:
    """Returns a generous bound on the memory, since a CPU process that runs out is killed."""
    return DEVICES / 2 * found.memory.held + found.update.scratch_bytes


def _host_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class _Timer:
    def __init__(
        self, submission: LoadedSubmission, configuration: Configuration | None, found: Estimate
    ) -> None:
        assert submission.definition is not None
        workload = StandIn(found.facts)
        rng = np.random.default_rng(0)
        params = workload.params(lambda shape: np.asarray(rng.random(shape, np.float32) - 0.5))
        self._batch = empty_batch(found.batch_size)
        self._trial = Trial(submission.definition, workload, as_namedtuple(configuration), params)
        self._carry = self._trial.step(
            Carry(self._trial.init(params), params, None), self._batch, jax.random.PRNGKey(0), 1, 0
        )

    def plain_seconds(self, count: int) -> float:
        self._move_to(count)
        self._run(_WARM_UP_STEPS)
        return self._run(_TIMED_STEPS) / _TIMED_STEPS

    def seconds_at(self, count: int) -> float:
        self._move_to(count - 1)
        self._run(1)
        return self._run(1)

    def _move_to(self, count: int) -> None:
        def moved(leaf: jax.Array) -> jax.Array | np.ndarray:
            return np.array(count, leaf.dtype) if is_counter(leaf) else leaf

        state = self._carry.state.copy()
        state["step"], state["optimizer"] = jax.tree.map(moved, (state["step"], state["optimizer"]))
        self._carry = self._carry._replace(state=state)

    def _run(self, steps: int) -> float:
        key = jax.random.PRNGKey(0)
        started = time.perf_counter()
        for _ in range(steps):
            self._carry = self._trial.step(self._carry, self._batch, key, 1, 0.0)
        jax.block_until_ready(self._carry)
        return time.perf_counter() - started
