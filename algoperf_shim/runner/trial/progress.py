"""How far a trial has got, and how it ended."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from ... import hosts, spec
from ...files import JsonObject
from ...results.divergence import DIVERGED, blow_up
from ...workloads.batches import Batch
from ..store.logger import Row

TARGET_REACHED = "target reached"
OUT_OF_TIME = "out of time"
STEP_LIMIT = "step limit"
CRASHED = "crashed"
STOPPED = "stopped by the submission"
SCHEDULE_OVER = "schedule over"
STOPPED_EARLY = "stopped early"


def _new_train_state() -> JsonObject:
    """The official runner's bookkeeping, which a submission may read."""
    return {
        "validation_goal_reached": False,
        "test_goal_reached": False,
        "is_time_remaining": True,
        "training_complete": False,
        "last_eval_time": 0.0,
        "last_step_end_time": None,
        "accumulated_submission_time": 0.0,
        "accumulated_eval_time": 0.0,
        "accumulated_logging_time": 0.0,
    }


@dataclasses.dataclass
class Progress:
    """All that a checkpoint holds besides arrays and log rows."""

    global_step: int = 0
    batches_read: int = 0
    preemption_count: int = 0
    total_duration: float = 0.0
    stop_message: str | None = None  # Set when the submission ends the trial.
    train_state: JsonObject = dataclasses.field(default_factory=_new_train_state)

    def ending(self, max_global_steps: int | None) -> str | None:
        """Why the trial is over, or `None` while it is not."""
        if self.train_state["validation_goal_reached"] and self.train_state["test_goal_reached"]:
            return TARGET_REACHED
        if self.stop_message is not None:
            return STOPPED
        if not self.train_state["is_time_remaining"]:
            return OUT_OF_TIME
        return STEP_LIMIT if self.global_step >= (max_global_steps or math.inf) else None


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A finished trial, as `outcome.json` stores it."""

    ending: str
    message: str
    steps: int
    seconds: float
    validation: float | None  # The target metric at the last evaluation.
    steps_to_target: int | None  # Both refer to the validation target, as scoring does.
    seconds_to_target: float | None


def crashed(reason: str) -> Outcome:
    return Outcome(CRASHED, reason, 0, 0.0, None, None, None)


def outcome_of(
    progress: Progress, ending: str, message: str | None, rows: list[Row], workload: spec.Workload
) -> Outcome:
    results = [row.values for row in rows if row.is_eval]
    reached = next((r for r in results if workload.has_reached_validation_target(r)), {})
    last = results[-1].get(f"validation/{workload.target_metric_name}") if results else None
    losses: list[Any] = [r.get("validation/loss", r.get("validation/ctc_loss", 0)) for r in results]
    start = next((row.values["loss"] for row in rows if "loss" in row.values), None)
    has_failed = last is not None and not math.isfinite(last)
    if not reached and (has_failed or blow_up(losses, start) is not None):
        ending, message = DIVERGED, message or f"Its last validation loss is {losses[-1]:.4g}."
    return Outcome(
        ending=ending,
        message=message or "",
        steps=progress.global_step,
        seconds=progress.train_state["accumulated_submission_time"],
        validation=last,
        steps_to_target=reached.get("global_step"),
        seconds_to_target=reached.get("score"),
    )


class CountedQueue(Iterator[Batch]):
    """An input queue that starts at, and keeps up to date, the progress's data position."""

    def __init__(self, queue: Iterator[Batch], progress: Progress) -> None:
        self._queue, self._progress = iter(queue), progress
        if hasattr(queue, "seek"):
            queue.seek(progress.batches_read)
        else:
            for _ in range(progress.batches_read):
                next(self._queue)

    def __next__(self) -> Batch:
        self._progress.batches_read += 1
        return hosts.global_batch(next(self._queue))
