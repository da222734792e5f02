"""Moves a checkpoint of an earlier sprint, of format 1 or 3, into today's sprint.

The trial keeps its moments, Kronecker factors, eigenbases, average, schedule and clipping. It goes
on under today's update rule, from the learning rate that it applied last.
"""

import dataclasses
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...optim.role import parse_role
from ..checkpoint import Leaves, Record
from ..hyperparameters import fields_of
from ..schedule import learning_rate, phases_of
from ..settings import Settings
from ..workload import Workload

_LOG = logging.getLogger(__name__)
_DIRECTION = ("optimizer", "direction")
# The running means of 1, the loss and the gradient's norm, in the release 0.2.
RUNNING_MEANS = ("optimizer", "1")
_LAST_RATE = ("optimizer", "rate", "rate")  # In the release 0.3.
_LONGEST_BLOCKED_EMBEDDING = 4096
_OTHER_MEANING = ("weight_decay", "weight_decay_mask")


def is_sprint(settings: Settings) -> bool:
    """Returns whether these are sprint's settings, or a subclass's."""
    return {"gradient_share", "learning_rate_factor"} <= fields_of(type(settings)).keys()


def record(old: Record, shapes: dict[str, tuple[int, ...]]) -> Record:
    """Returns the record to go on with. A setting that it lacks takes today's value."""
    settings: dict[str, Any] = {k: v for k, v in old.settings.items() if k not in _OTHER_MEANING}
    settings["fine_tuning"] = False  # The last learning rate is already a fine-tuning's.
    roles = dict(old.roles)
    for path, role in old.roles.items():
        kind, _, axes = role.partition(":")
        if kind == "embedding" and _longest_side(shapes[path], axes) <= _LONGEST_BLOCKED_EMBEDDING:
            roles[path] = f"hidden:{axes}"  # Its moments are in blocks, and stay there.
    return old._replace(settings=settings, roles=roles)


def _longest_side(shape: tuple[int, ...], axes: str) -> int:
    return max(parse_role(f"hidden:{axes}", shape).fold or ())


def settings(kept: Settings, leaves: Leaves, workload: Workload, release: str) -> Settings:
    """Moves the adaptive factor that the learning rate last had into its peak, and says so."""
    factor = 1.0
    if RUNNING_MEANS in leaves:
        _, loss, norm = np.asarray(leaves[RUNNING_MEANS], float)
        factor = float(np.clip(np.cbrt(loss / max(norm, 1e-30)), 0.2, 2))
    elif _LAST_RATE in leaves:
        position = int(leaves["step",]) - 1 - (1 - kept.echo_worth) * int(leaves["repeats",])
        scheduled = float(learning_rate(kept, phases_of(kept, workload), jnp.float32(position)))
        factor = float(leaves[_LAST_RATE]) / scheduled if scheduled > 0 else 1.0
    continued = dataclasses.replace(kept, learning_rate=kept.learning_rate * (factor or 1))
    if jax.process_index() == 0:
        _LOG.warning(
            "This trial began under the earlier sprint of the release %s. It goes on under today's "
            "rules, with a peak learning rate of %.3g. To finish it exactly as it began, resume "
            "this checkpoint on that release.",
            release,
            continued.learning_rate,
        )
    return continued


def leaves(old: Leaves) -> Leaves:
    """Drops the running means, and brings the moments to the scale of today's gradients.

    A sprint with running means divided its gradients by three times their typical norm, where
    clipping divides by the norm.
    """
    has_means = RUNNING_MEANS in old or _LAST_RATE in old
    scales = {"mu": 3, "nu": 9, "factors": 9} if has_means else {}
    new = {path: leaf for path, leaf in old.items() if path[0] != "optimizer"}
    for path, leaf in old.items():
        if path[:2] == _DIRECTION:
            # After the side of `on_matrices` comes the field, but for the blocks' two moments.
            field = path[4] if path[3] == "moments" else path[3]
            new[path] = np.asarray(leaf) * scales[field] if field in scales else leaf
    return new
