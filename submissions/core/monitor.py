"""The trial: logs metrics and watches for a run that only skips, without stalling the device."""

import collections
import logging

from .state import Metrics
from .workload import Workload, spec_of

_LOG = logging.getLogger(__name__)
_WATCH_PERIOD = 20


def _is_logged(global_step: int) -> bool:
    """The reference's steps. The official logger rewrites its whole file at each call."""
    return global_step <= 100 or global_step % 500 == 0


def _skips_in_a_row(metrics: Metrics) -> float:
    return metrics.read()["consecutive_skips"]


def _stuck(skips: float) -> str:
    return (
        f"The last {skips:.0f} steps were all skipped: each had a non-finite gradient, an "
        "overflowing gradient norm or no valid example. Lower learning_rate, and check the data "
        "for NaN, inf and all-zero weights. In float16, try bfloat16 or a lower loss_scale."
    )


class Monitor:
    """Holds metrics until the device has produced them."""

    def __init__(self, workload: Workload, max_consecutive_skips: int) -> None:
        self._workload = workload
        self._max_skips = max_consecutive_skips
        self._pending: collections.deque[tuple[int, Metrics]] = collections.deque()
        self._latest: Metrics | None = None
        self._watched: Metrics | None = None
        self._warned = False

    def record(self, global_step: int, metrics: Metrics) -> None:
        """Call just after a step is queued: the logger's time then overlaps the device's."""
        self._latest = metrics
        self._write(wait=False)
        if _is_logged(global_step) and getattr(self._workload, "metrics_logger", None) is not None:
            metrics.vector.copy_to_host_async()
            self._pending.append((global_step, metrics))

    def flush(self) -> None:
        """Writes all that is pending. Call before an evaluation, which waits for the device."""
        self._write(wait=True)
        if self._latest is not None and self._latest.is_ready() and not self._warned:
            skips = _skips_in_a_row(self._latest)
            if skips >= _WATCH_PERIOD:
                _LOG.warning("%s", _stuck(skips))
                self._warned = True

    def stop_if_stuck(self, global_step: int) -> None:
        """Call before a step donates its buffers: the last evaluation will need them.

        It reads metrics that are a fixed number of steps old, so the device has work queued
        meanwhile and the step at which a run ends does not depend on timing.
        """
        if global_step % _WATCH_PERIOD:
            return
        watched, self._watched = self._watched, self._latest
        if watched is not None and (skips := _skips_in_a_row(watched)) >= self._max_skips:
            message = f"Stopping at step {global_step}. {_stuck(skips)}"
            _LOG.error("%s", message)
            self._warned = True
            raise spec_of(self._workload).TrainingCompleteError(message)

    def _write(self, wait: bool) -> None:
        while self._pending and (wait or self._pending[0][1].is_ready()):
            global_step, metrics = self._pending.popleft()
            row = metrics.read()
            del row["consecutive_skips"]
            row["skipped_steps"] = int(row["skipped_steps"])
            if (logger := self._workload.metrics_logger) is not None:
                logger.append_scalar_metrics(row, global_step)
