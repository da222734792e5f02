"""When a run counts as having diverged."""

import math
from collections.abc import Sequence

DIVERGED = "diverged"
_GROWTH = 10
_EXPLOSION = 1000


def diverged_from(losses: Sequence[float], metrics: Sequence[float]) -> int | None:
    """Returns the index of the evaluation from which on a run has diverged, if it has.

    From there on, each validation loss is not finite or is ten times the first finite one, or the
    metric is no longer finite. A metric can be undefined for a healthy model, as a correlation is
    for constant predictions, so one that has never been finite is no evidence beside a loss.

    Args:
        losses: The validation loss at each evaluation, or nothing if the workload reports none.
        metrics: The workload's own metric at each evaluation.
    """
    is_healthy = [math.isfinite(metric) for metric in metrics]
    if losses:
        if not any(is_healthy):
            is_healthy = [True] * len(metrics)
        limit = _tenfold(next(filter(math.isfinite, losses), 0.0))
        is_healthy = [
            has_metric and loss <= limit
            for has_metric, loss in zip(is_healthy, losses, strict=True)
        ]
    first = max((index + 1 for index, healthy in enumerate(is_healthy) if healthy), default=0)
    return first if first < len(metrics) else None


def first_step_blew_up(losses: Sequence[float], batch_losses: Sequence[float]) -> bool:
    """Returns whether the harm was done before the first evaluation, and never undone.

    Only the first batch's loss is of the untrained model, and that batch may have been an easy one.
    So every later batch and every validation loss must be ten times as high. A run whose validation
    loss falls is still learning, unless it ends a thousand times as high.

    Args:
        losses: The validation loss at each evaluation.
        batch_losses: The loss of each training batch that was logged.
    """
    if not losses or len(batch_losses) < 2:
        return False
    first_batch, *later_batches = batch_losses
    limit = _tenfold(first_batch)
    if not math.isfinite(limit) or any(loss <= limit for loss in [*later_batches, *losses]):
        return False
    has_exploded = losses[-1] > _EXPLOSION * max(abs(first_batch), 1)
    return has_exploded or losses[-1] >= losses[0]


def _tenfold(loss: float) -> float:
    """A loss near or below 0 must rise by at least 1, since its ratio says nothing."""
    return loss + max((_GROWTH - 1) * abs(loss), 1)
