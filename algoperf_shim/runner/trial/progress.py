"""How far a trial has got, and how it ended."""

import dataclasses
import math
from collections.abc import Callable, Iterator

from ... import hosts, spec
from ...files import JsonObject
from ...results.divergence import DIVERGED, diverged_from, ends_worse_than_untrained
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
    """Returns the official runner's initial `train_state`, which a submission may read."""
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
    """The progress of a trial is all that a checkpoint holds besides arrays and log rows."""

    global_step: int = 0  # It does not count the steps on echoed batches.
    echoed_batches: int = 0
    batches_read: int = 0
    preemption_count: int = 0
    total_duration: float = 0.0
    stop_message: str | None = None  # Set when the submission ends the trial.
    train_state: JsonObject = dataclasses.field(default_factory=_new_train_state)

    def ending(self, max_global_steps: int | None) -> str | None:
        """Returns why the trial is over, or `None` while it is not."""
        if self.train_state["validation_goal_reached"] and self.train_state["test_goal_reached"]:
            return TARGET_REACHED
        if self.stop_message is not None:
            return STOPPED
        if not self.train_state["is_time_remaining"]:
            return OUT_OF_TIME
        return STEP_LIMIT if self.global_step >= (max_global_steps or math.inf) else None


@dataclasses.dataclass(frozen=True)
class Outcome:
    """An outcome says how a trial ended, as `outcome.json` stores it."""

    ending: str
    message: str
    steps: int
    seconds: float
    validation: float | None  # The target metric at the last evaluation.
    steps_to_target: int | None  # Both refer to the validation target, as scoring does.
    seconds_to_target: float | None
    schedule_steps: int | None = None  # The step at which its learning-rate schedule ends.
    echoed_batches: int = 0  # The updates that it took besides its `steps`.


def crashed(reason: str) -> Outcome:
    """Returns the outcome of a trial that crashed."""
    return Outcome(
        ending=CRASHED,
        message=reason,
        steps=0,
        seconds=0.0,
        validation=None,
        steps_to_target=None,
        seconds_to_target=None,
    )


def outcome_of(
    progress: Progress,
    ending: str,
    message: str | None,
    rows: list[Row],
    workload: spec.Workload,
    untrained_loss: Callable[[], float],
) -> Outcome:
    """Returns a trial's outcome from its progress and its log, and detects divergence.

    `untrained_loss` evaluates the initial weights, and is called only if the loss ends high.
    """
    results = [row.values for row in rows if row.is_eval]
    reached = next((r for r in results if workload.has_reached_validation_target(r)), {})
    metric = workload.target_metric_name
    metrics = [result.get(f"validation/{metric}", math.nan) for result in results]
    losses = _column(results, "validation/loss") or _column(results, "validation/ctc_loss")
    first_batch_loss = next((row.values["loss"] for row in rows if "loss" in row.values), math.inf)
    has_diverged = diverged_from(losses=losses, metrics=metrics) is not None
    if losses and not (reached or has_diverged):
        has_diverged = ends_worse_than_untrained(losses[-1], first_batch_loss, untrained_loss)
    if has_diverged and not reached:
        ending = DIVERGED
        is_loss_at_fault = losses and (math.isfinite(metrics[-1]) or not math.isfinite(losses[-1]))
        evidence = f"loss is {losses[-1]:.4g}" if is_loss_at_fault else f"{metric} is {metrics[-1]}"
        message = message or f"Its last validation {evidence}."
    return Outcome(
        ending=ending,
        message=message or "",
        steps=progress.global_step,
        seconds=progress.train_state["accumulated_submission_time"],
        validation=metrics[-1] if metrics else None,
        steps_to_target=reached.get("global_step"),
        seconds_to_target=reached.get("score"),
        echoed_batches=progress.echoed_batches,
    )


def _column(rows: list[JsonObject], name: str) -> list[float]:
    """Returns a value for each row, with NaN for a gap, or nothing if no row has that name."""
    if not any(name in row for row in rows):
        return []
    return [row.get(name, math.nan) for row in rows]


class CountedQueue(Iterator[Batch]):
    """Wraps an input queue, to resume it at the saved position and to count its batches."""

    def __init__(self, queue: Iterator[Batch], progress: Progress) -> None:
        self._queue = iter(queue)
        self._progress = progress
        if hasattr(queue, "seek"):
            queue.seek(progress.batches_read)
        else:
            for _ in range(progress.batches_read):
                next(self._queue)

    def __next__(self) -> Batch:
        self._progress.batches_read += 1
        return hosts.global_batch(next(self._queue))
