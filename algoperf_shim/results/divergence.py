"""When a run counts as having blown up."""

import math
from collections.abc import Sequence

DIVERGED = "diverged"
_GROWTH = 10


def blow_up(losses: Sequence[float], first_batch: float | None = None) -> int | None:
    """Returns the index from which every loss is not finite, or is ten times the first.

    One step may do the harm before the first evaluation, so the first batch's loss counts too. A
    loss near or below 0 must rise by at least 1, since its ratio says nothing.
    """
    start = min(filter(math.isfinite, [*losses[:1], first_batch or math.inf]), default=0.0)
    limit = start + max((_GROWTH - 1) * abs(start), 1)
    sound = [index for index, loss in enumerate(losses) if loss <= limit]
    first = sound[-1] + 1 if sound else 0
    return first if first < len(losses) else None
