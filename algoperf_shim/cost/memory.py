"""What a submission keeps on one of the official devices, and whether that fits."""

import dataclasses
import math

import jax
from jax.sharding import AbstractMesh, AxisType

from submissions.core import StepConfig, init_state
from submissions.core.evaluation import KEPT_BATCHES
from submissions.core.layout import Shardings, layout_of
from submissions.core.state import TrainState
from submissions.core.step_config import configure, trial_settings
from submissions.sharding.mesh import BATCH_AXIS

from ..errors import ShimError
from ..runner.loading import LoadedSubmission
from ..runner.search_space import Point, as_namedtuple
from .facts import DEVICES, Facts
from .stand_in import StandIn

SPARE_BYTES = 2e9  # With less than this left, fragmentation or a misestimate may end a run.


@dataclasses.dataclass(frozen=True)
class OfficialTrial:
    """A submission on an official workload's shapes, laid out for four accelerators."""

    workload: StandIn
    config: StepConfig
    state: TrainState  # Its shapes.
    batch_size: int


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes on one device."""

    held: float  # The state and the weights, during an evaluation, when they are largest.
    training: float
    evaluation: float
    spare: float

    @property
    def fits(self) -> bool:
        return self.spare >= SPARE_BYTES


def official_trial(
    submission: LoadedSubmission, point: Point | None, facts: Facts
) -> OfficialTrial:
    if (algorithm := submission.definition) is None:
        raise ShimError(
            f"{submission.name} has a step of its own. Build it on `Submission` to see its cost."
        )
    workload = StandIn(facts)
    settings = trial_settings(algorithm, workload, as_namedtuple(point))
    mesh = AbstractMesh((DEVICES,), (BATCH_AXIS,), axis_types=(AxisType.Auto,))
    layout = layout_of(settings.sharding, workload.shapes, accelerators=mesh)
    config = configure(algorithm, workload, settings, layout)
    state = jax.eval_shape(init_state, config, workload.shapes)
    size = submission.own_batch_size(facts.name) or facts.batch_size
    return OfficialTrial(workload, config, state, size)


def memory_of(trial: OfficialTrial, passes: int = 1, update_scratch: float = 0) -> Memory:
    """`update_scratch` is the most that the gradient and the update's own buffers take at once."""
    config, facts, params = trial.config, trial.workload.facts, trial.workload.shapes
    layout, settings = config.layout, config.static_settings
    whole = _bytes(params, layout.for_evaluation())
    in_training = _bytes(params, layout.for_training())
    state = _bytes(trial.state, layout.for_state(trial.state))
    swaps = settings.weight_average != "none" or config.algorithm.eval_params is not None
    held = state + whole + swaps * _bytes(params, layout.for_state(params))

    scale, parts = trial.batch_size / facts.batch_size, settings.grad_accumulation_steps
    batches = scale * facts.batch_bytes * (1 + KEPT_BATCHES * (swaps and facts.has_statistics))
    # The gradient; for each further pass, other weights and their gradient; a sum of the parts;
    # and the weights, gathered.
    copies = 1 + 2 * (passes - 1) + (parts > 1) + (in_training < whole)
    backward = scale * facts.training_bytes / parts + copies * whole
    training = state + in_training + batches + max(backward, update_scratch)
    evaluation = held + facts.evaluation_bytes
    return Memory(held, training, evaluation, facts.pool_bytes - max(training, evaluation))


def _bytes(tree: object, shardings: Shardings) -> int:
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(shardings), strict=True)
    return sum(math.prod(place.shard_shape(x.shape)) * x.dtype.itemsize for x, place in pairs)
