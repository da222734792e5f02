"""Logs a trial's metrics and ends a trial that only skips steps, without stalling the device."""

import collections
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from .settings import Settings
from .step import Metrics
from .workload import Workload, spec_of

_LOG = logging.getLogger(__name__)
_WATCH_PERIOD = 20  # Steps between two looks at the count of skipped steps.


class _Step(NamedTuple):
    number: int
    metrics: Metrics
    is_logged: bool
    # Numbers for the step's row. A value with a `read` method gives several, by name.
    columns: Mapping[str, Any]

    def arrays(self) -> list[Any]:
        columns = jax.tree.leaves(self.columns)
        return [self.metrics.vector, *(x for x in columns if isinstance(x, jax.Array))]


class Monitor:
    """Holds metrics until the device has produced them.

    Steps wait in groups, each of which ends at a logged step or after `_WATCH_PERIOD` steps. Only a
    group's last step is read, unless its count of skipped steps shows that the others need a look.

    Attributes:
        fault_finder: Gives the `FaultFinder` that names a skipped step's parameter, or `None`.
    """

    def __init__(self, workload: Workload, settings: Settings) -> None:
        self._workload, self._settings = workload, settings
        self.fault_finder: Callable[[], Any] | None = None
        self._groups: collections.deque[list[_Step]] = collections.deque()
        self._open_group: list[_Step] = []
        self._skipped = 0.0
        self._latest: Metrics | None = None
        self._watched: Metrics | None = None
        self._has_warned = False

    @property
    def _logger(self) -> Any:
        return getattr(self._workload, "metrics_logger", None)

    def wants_layers(self, global_step: int) -> bool:
        """Returns whether this step logs each parameter's norms."""
        period = self._settings.diagnostics_period
        return period is not None and global_step % period == 0 and self._logger is not None

    def wants_row(self, global_step: int) -> bool:
        """Returns whether this step is logged.

        By default those are the steps that the reference logs, since the official logger rewrites
        its file each time. A logger that can afford more has a `period` of its own.
        """
        period = self._settings.log_period
        is_early = period is None and global_step <= 100
        is_due = is_early or global_step % (period or getattr(self._logger, "period", 500)) == 0
        return (is_due and self._logger is not None) or self.wants_layers(global_step)

    def record(
        self, global_step: int, metrics: Metrics, is_logged: bool, columns: Mapping[str, Any]
    ) -> None:
        """Takes a step just after it is queued, so that the logger's time overlaps the device's."""
        self._latest = metrics
        self._write(wait=False)
        if self._logger is not None:
            self._open_group.append(_Step(global_step, metrics, is_logged, columns))
            if is_logged or global_step % _WATCH_PERIOD == 0:
                self._close_group()

    def flush(self) -> None:
        """Writes all that is pending. Call it before an evaluation, which waits for the device."""
        if self._open_group:
            self._close_group()
        self._write(wait=True)
        latest: Any = self._latest
        if latest is None or not latest.vector.is_ready() or self._has_warned:
            return
        if latest.read()["consecutive_skips"] >= _WATCH_PERIOD:
            _LOG.warning("%s", self._explain_skips(latest))
            self._has_warned = True

    def stop_if_stuck(self, global_step: int) -> None:
        """Ends a trial that only skips. Call it before a step donates what the runner evaluates.

        It reads metrics that are a fixed number of steps old, so the device has work queued
        meanwhile and the step at which a run ends does not depend on timing.
        """
        if global_step % _WATCH_PERIOD:
            return
        watched, self._watched = self._watched, self._latest
        if watched and watched.read()["consecutive_skips"] >= self._settings.max_consecutive_skips:
            message = f"Stopping at step {global_step}. {self._explain_skips(watched)}"
            _LOG.error("%s", message)
            self._has_warned = True
            raise spec_of(self._workload).TrainingCompleteError(message)

    def _close_group(self) -> None:
        for array in self._open_group[-1].arrays():
            array.copy_to_host_async()
        self._groups.append(self._open_group)
        self._open_group = []

    def _write(self, wait: bool) -> None:
        while self._groups and (wait or all(x.is_ready() for x in self._groups[0][-1].arrays())):
            group = self._groups.popleft()
            before, self._skipped = self._skipped, group[-1].metrics.read()["skipped_steps"]
            first_fault = None
            if self._skipped > before:  # Only the first of several skips in a row gets a row.
                firsts = (x for x in group if x.metrics.read()["consecutive_skips"] == 1)
                first_fault = next((step for step in firsts if self._fault(step.metrics)[1]), None)
            for step in group:
                if step.is_logged or step is first_fault:
                    self._write_row(step)

    def _write_row(self, step: _Step) -> None:
        row = step.metrics.read()
        if row.pop("consecutive_skips") and all(fault := self._fault(step.metrics)):
            row["fault/{}/{}".format(*fault)] = step.number
        row["skipped_steps"] = int(row["skipped_steps"])
        for name, value in step.columns.items():
            row |= value.read() if hasattr(value, "read") else {name: np.asarray(value).item()}
        if self._logger is not None:
            self._logger.append_scalar_metrics(row, step.number)

    def _fault(self, metrics: Metrics) -> tuple[str | None, str | None]:
        """Returns whether the "gradient" or the "update" was not finite, and at which parameter."""
        if not np.isfinite(metrics.read()["grad_norm"]):
            kind = "gradient"
        elif metrics.bad_updates is not None and np.any(np.asarray(metrics.bad_updates)):
            kind = "update"
        else:
            return None, None
        finder = self.fault_finder and self.fault_finder()
        return kind, finder.path_of(metrics) if finder else None

    def _explain_skips(self, metrics: Metrics) -> str:
        kind, path = self._fault(metrics)
        skipped = f"The last {metrics.read()['consecutive_skips']:.0f} steps were all skipped"
        if kind == "update":
            return (
                f"{skipped}: the gradient was finite, but the optimizer made an update that was "
                f"not, first for {path or 'one parameter'}. Lower learning_rate, and look in the "
                "optimizer for a division by zero or the root of a negative number."
            )
        if kind == "gradient":
            return (
                f"{skipped}: the gradient was not finite or its norm overflowed, first at "
                f"{path or 'one parameter'}. Lower learning_rate, and check the data for NaN and "
                "inf. In float16, try bfloat16 or a lower loss_scale."
            )
        return (
            f"{skipped}: the batch had no valid example, or the model's state stopped being "
            "finite. Check the data for NaN, inf and all-zero weights, and lower learning_rate."
        )
