"""Decides whether a run has diverged."""

import math
from collections.abc import Callable, Mapping, Sequence

DIVERGED = "diverged"
LOSSES = ("validation/loss", "validation/ctc_loss")
_GROWTH = 10


def diverged_from(losses: Sequence[float], metrics: Sequence[float]) -> int | None:
    """Returns the index of the evaluation from which on a run has diverged, if it has.

    From there on, each validation loss is not finite or is ten times the first finite one, or the
    metric is no longer finite. A metric can be undefined for a healthy model, as a correlation is
    for constant predictions, so one that has never been finite is no evidence beside a loss,
    and the first evaluation's is no evidence on its own.

    Args:
        losses: The validation loss at each evaluation, or nothing if the workload reports none.
        metrics: The workload's own metric at each evaluation.
    """
    is_healthy = [math.isfinite(metric) for metric in metrics]
    if not losses and len(metrics) == 1:
        return None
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


def ends_worse_than_untrained(
    last_loss: float, first_batch_loss: float, untrained_loss: Callable[[], float]
) -> bool:
    """Returns whether a run's last validation loss is ten times that of the untrained model.

    The first evaluation follows the first step, so it does not show what harm that step did.

    Args:
        last_loss: The validation loss at the last evaluation.
        first_batch_loss: The untrained model's loss on the first batch. That batch may be an easy
            one, so it only spares the runs that end near or below it the extra evaluation.
        untrained_loss: Evaluates the untrained model on the validation data.
    """
    return last_loss > _tenfold(first_batch_loss) and last_loss > _tenfold(untrained_loss())


def validation_loss(evaluation: Mapping[str, float]) -> float | None:
    """Returns an evaluation's validation loss, or `None` if the workload reports none."""
    return next((evaluation[name] for name in LOSSES if name in evaluation), None)


def _tenfold(loss: float) -> float:
    """Returns ten times a loss, but at least 1 more, since a ratio near 0 says nothing."""
    return loss + max((_GROWTH - 1) * abs(loss), 1)
