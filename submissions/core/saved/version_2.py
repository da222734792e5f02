"""Migrates version 2, whose record lacks some keys and whose tiles' factors are not rotated."""

import numpy as np

from ..fields import fields_of
from ..settings import Settings
from .form import Leaves
from .record import Record

# With these values, sprint takes the steps that it took before it had the keys.
SPRINT_KEYS = {
    **{"whitened_factors": False, "flat_power": 0.0, "pace_power": 0.6, "decay_power": 1.0},
    **{"epochs": 1.0, "norm_batch_size": 0},
}


def is_sprint(settings: Settings) -> bool:
    return {"gradient_share", "adaptive_rate"} <= fields_of(type(settings)).keys()


def record(old: Record, today: Settings) -> Record:
    added = SPRINT_KEYS if is_sprint(today) else {"norm_batch_size": 0}
    return old._replace(settings=added | old.settings)


def leaves(old: Leaves) -> Leaves:
    """Puts each factor of `scale_by_tiled_soap` into its basis, where it is kept now."""
    new = dict(old)
    for path, factor in old.items():
        if path[-2:-1] == ("factors",) and (*path[:-2], "moments", "mu") in old:
            basis = np.asarray(old[*path[:-2], "bases", path[-1]])
            new[path] = basis.swapaxes(-1, -2) @ np.asarray(factor) @ basis
    return new
