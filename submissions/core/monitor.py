"""The trial: logs metrics and watches for a run that only skips, without stalling the device."""

import collections
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax

from .diagnostics import Readings
from .settings import Settings
from .state import Metrics
from .workload import Workload, spec_of

_LOG = logging.getLogger(__name__)
_WATCH_PERIOD = 20


class _Step(NamedTuple):
    number: int
    metrics: Metrics
    readings: Readings | None  # It is `None` if the step is not one of those that are logged.
    counts: Mapping[str, int]  # Columns that the host knows.

    def arrays(self) -> list[jax.Array]:
        """Returns what its row is made of."""
        layers = self.readings is not None and self.readings.squares is not None
        extra = self.readings, self.metrics.grad_squares if layers else None
        return [self.metrics.vector, *jax.tree.leaves(extra)]


class Monitor:
    """Holds metrics until the device has produced them.

    Steps wait in groups, each of which ends at a logged step or after `_WATCH_PERIOD` steps. Only a
    group's last step is read, unless its count of skips shows that the others need a look.
    """

    def __init__(self, workload: Workload, settings: Settings, paths: Sequence[str] = ()) -> None:
        self._workload, self._settings, self._paths = workload, settings, paths
        self.fault_of: Callable[[Metrics], str | None] | None = None
        self._groups: collections.deque[list[_Step]] = collections.deque()
        self._open: list[_Step] = []
        self._skipped = 0.0
        self._latest: Metrics | None = None
        self._watched: Metrics | None = None
        self._warned = False

    def wants_layers(self, global_step: int) -> bool:
        period = self._settings.diagnostics_period
        return period is not None and global_step % period == 0 and self._has_logger()

    def wants_row(self, global_step: int) -> bool:
        """By default the reference's steps, since the official logger rewrites its file each time.

        A logger that can afford more has a `period` of its own.
        """
        period, logger = self._settings.log_period, getattr(self._workload, "metrics_logger", None)
        usual = getattr(logger, "period", 500)
        is_due = global_step % (period or usual) == 0 or (period is None and global_step <= 100)
        return (is_due and self._has_logger()) or self.wants_layers(global_step)

    def record(
        self,
        global_step: int,
        metrics: Metrics,
        readings: Readings | None,
        counts: Mapping[str, int] | None = None,
    ) -> None:
        """Call just after a step is queued: the logger's time then overlaps the device's."""
        self._latest = metrics
        self._write(wait=False)
        if self._has_logger():
            self._open.append(_Step(global_step, metrics, readings, counts or {}))
            if readings is not None or global_step % _WATCH_PERIOD == 0:
                self._close_group()

    def flush(self) -> None:
        """Writes all that is pending. Call before an evaluation, which waits for the device."""
        if self._open:
            self._close_group()
        self._write(wait=True)
        if self._latest is None or not self._latest.is_ready() or self._warned:
            return
        if self._latest.read()["consecutive_skips"] >= _WATCH_PERIOD:
            _LOG.warning("%s", self._stuck(self._latest))
            self._warned = True

    def stop_if_stuck(self, global_step: int) -> None:
        """Call before a step donates its buffers: the last evaluation will need them.

        It reads metrics that are a fixed number of steps old, so the device has work queued
        meanwhile and the step at which a run ends does not depend on timing.
        """
        if global_step % _WATCH_PERIOD:
            return
        watched, self._watched = self._watched, self._latest
        if watched and watched.read()["consecutive_skips"] >= self._settings.max_consecutive_skips:
            message = f"Stopping at step {global_step}. {self._stuck(watched)}"
            _LOG.error("%s", message)
            self._warned = True
            raise spec_of(self._workload).TrainingCompleteError(message)

    def _has_logger(self) -> bool:
        return getattr(self._workload, "metrics_logger", None) is not None

    def _close_group(self) -> None:
        for array in self._open[-1].arrays():
            array.copy_to_host_async()
        self._groups.append(self._open)
        self._open = []

    def _write(self, wait: bool) -> None:
        while self._groups and (wait or all(x.is_ready() for x in self._groups[0][-1].arrays())):  # type: ignore[attr-defined]
            group = self._groups.popleft()
            before, self._skipped = self._skipped, group[-1].metrics.read()["skipped_steps"]
            fault_step = self._first_fault(group) if self._skipped > before else None
            for step in group:
                if step is fault_step or step.readings is not None:
                    self._write_row(step)

    def _first_fault(self, group: list[_Step]) -> _Step | None:
        """Only the first of several skips in a row gets a row of its own."""
        firsts = (step for step in group if step.metrics.read()["consecutive_skips"] == 1)
        return next((step for step in firsts if self._fault(step.metrics)), None)

    def _fault(self, metrics: Metrics) -> str | None:
        return self.fault_of(metrics) if self.fault_of else None

    def _write_row(self, step: _Step) -> None:
        row = step.metrics.read()
        if row.pop("consecutive_skips") and (fault := self._fault(step.metrics)):
            row[f"fault/{fault}"] = step.number
        row["skipped_steps"] = int(row["skipped_steps"])
        row.update(step.counts)
        row.update(step.readings.columns(self._paths, step.metrics) if step.readings else ())
        if (logger := self._workload.metrics_logger) is not None:
            logger.append_scalar_metrics(row, step.number)

    def _stuck(self, metrics: Metrics) -> str:
        where, _, path = (self._fault(metrics) or "").partition("/")
        skipped = f"The last {metrics.read()['consecutive_skips']:.0f} steps were all skipped"
        if where == "update":
            return (
                f"{skipped}: the gradient was finite, but the optimizer made an update that was "
                f"not, first for {path}. Lower learning_rate, and look in the optimizer for a "
                "division by zero or the root of a negative number."
            )
        if where == "gradient":
            return (
                f"{skipped}: the gradient was not finite or its norm overflowed, first at {path}. "
                "Lower learning_rate, and check the data for NaN and inf. In float16, try "
                "bfloat16 or a lower loss_scale."
            )
        return (
            f"{skipped}: the batch had no valid example, or the model's state stopped being "
            "finite. Check the data for NaN, inf and all-zero weights, and lower learning_rate."
        )
