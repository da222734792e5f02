"""Notices when a trial's schedule is over and more steps would change nothing."""

import hashlib
import math

import jax
import jax.numpy as jnp
import numpy as np

from submissions.core.schedule import learning_rate, phases_of

from ... import hosts
from ...files import JsonObject
from ..plan.job import Job
from .calls import Calls

_FIRST_GAP = 10  # Longer than the period of an optimizer such as Lookahead.


class PlateauCheck:
    """Ends a trial whose evaluated weights no longer change after its schedule is over.

    Once the learning rate is 0, it compares those weights at doubling intervals. The learning rate
    alone does not tell: an average of the weights goes on moving for a while, and an optimizer may
    have a learning rate of its own. A trial with a step limit runs on to that.

    Attributes:
        state: What a checkpoint must hold for a resumed run to end at the same step.
    """

    def __init__(self, job: Job, calls: Calls, state: JsonObject) -> None:
        self._calls, self.state = calls, state
        self._end = math.inf
        if calls.trial is not None and job.max_global_steps is None:
            settings = calls.trial.settings
            timeline = phases_of(settings, job.workload)
            self._end = timeline.warmup + timeline.stable + timeline.decay
            self._final_learning_rate = jax.jit(
                lambda: learning_rate(settings, timeline, jnp.int32(2**30))
            )

    @property
    def reason(self) -> str | None:
        """Returns why the trial is over, or `None` if the weights may still change."""
        if not self.state.get("unchanged") or self._end == math.inf:
            return None
        return (
            f"The learning rate is 0 from step {self._end} on, and the weights no longer change. "
            "To train for longer, raise step_hint_factor or end_factor."
        )

    def is_due(self, global_step: int) -> bool:
        """Returns whether the weights should be evaluated and compared at this step."""
        if global_step < self.state.get("next_step", 0) or global_step < self._end:
            return False
        if self._final_learning_rate() != 0:
            self._end = math.inf
            return False
        # Skipped steps do not advance the schedule.
        return int(self._calls.optimizer_state[0]["step"]) >= self._end

    def check(self, global_step: int) -> None:
        """Compares the evaluated weights with those of the last check, and schedules the next."""
        digest = hashlib.sha256()
        for leaf in jax.tree.leaves(hosts.gathered(self._calls.params)):
            digest.update(np.asarray(leaf).tobytes())
        gap = 2 * self.state.get("gap", _FIRST_GAP // 2)
        self.state = {
            "unchanged": digest.hexdigest() == self.state.get("digest"),
            "digest": digest.hexdigest(),
            "gap": gap,
            "next_step": global_step + gap,
        }
