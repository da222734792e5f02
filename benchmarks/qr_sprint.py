"""Sprint's first design, which `algoperf-shim cost` should find too large and too slow.

Every device keeps all the state, the bases turn by QR and more often, and a `cond` in each step
decides when.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import optax

from submissions import sprint
from submissions.core import Context, ShardingName, Submission
from submissions.optim.spread import Spread


@dataclass(frozen=True, kw_only=True)
class QrSprintSettings(sprint.SprintSettings):
    sharding: ShardingName = "replicated"

    def for_horizon(self, horizon: int) -> "QrSprintSettings":
        interval = round(10 * (horizon / 700) ** (1 / 3))
        return replace(super().for_horizon(horizon), precondition_frequency=interval)


class TurnByQr(Spread):
    """It branches on the device, as the base class does, and replaces the turn."""

    def map(self, decompose: object, stacks: object, *more: object) -> object:
        def turn(factor: jax.Array, basis: jax.Array) -> jax.Array:
            return jnp.linalg.qr(jnp.matmul(factor, basis, precision="highest") + 1e-6 * basis)[0]

        return jax.tree.map(turn, stacks, *more)


def build(s: QrSprintSettings, context: Context) -> optax.GradientTransformation:
    return sprint.build(s, replace(context, spread=TurnByQr()))


SUBMISSION = Submission(QrSprintSettings, build)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
