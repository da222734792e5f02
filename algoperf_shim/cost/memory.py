"""What a submission keeps on one of the official devices, and whether that fits."""

import dataclasses
import math

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh

from submissions.core import Settings, StepConfig, init_state
from submissions.core.features.evaluation import KEPT_BATCHES
from submissions.core.features.output_layers import with_output_layers
from submissions.core.layout import Shardings, layout_of
from submissions.core.settings import resolve_settings
from submissions.core.step import TrainState
from submissions.core.step_config import configure
from submissions.core.workload import Batch, ModelState, Params, Workload
from submissions.sharding.mesh import BATCH_AXIS

from ..errors import ShimError
from ..runner.plan.loading import LoadedSubmission
from ..runner.plan.search_space import Configuration, as_namedtuple
from .facts import DEVICES, Facts
from .stand_in import StandIn

SPARE_BYTES = 2e9  # With less than this left, fragmentation or a misestimate may end a run.


@dataclasses.dataclass(frozen=True)
class OfficialTrial:
    """This is a submission on an official workload's shapes, laid out for four accelerators."""

    workload: StandIn
    config: StepConfig
    settings: Settings
    state: TrainState  # Its shapes.
    batch_size: int


@dataclasses.dataclass(frozen=True)
class Memory:
    """These figures give the bytes that a submission needs on one device."""

    pool: float
    weights: float  # One whole copy of the weights. A gradient has the same size.
    resident: float  # Between steps: the state, the weights and the batches.
    held: float  # The state and the weights, during an evaluation, when they are largest.
    training: float
    evaluation: float

    @property
    def spare(self) -> float:
        """Returns the bytes that are still free at the peak."""
        return self.pool - max(self.training, self.evaluation)

    @property
    def fits(self) -> bool:
        """Returns whether enough memory is free at the peak for a run to be safe."""
        return self.spare >= SPARE_BYTES


def official_config(
    submission: LoadedSubmission,
    configuration: Configuration | None,
    workload: Workload,
    params: Params,
    mesh: Mesh | AbstractMesh,
    first: tuple[ModelState, Batch] | None = None,
) -> StepConfig:
    """Returns the step's configuration for a submission on a mesh of four devices.

    Without a `first` state and batch, the output layers are found without a trace.
    """
    if (algorithm := submission.definition) is None:
        raise ShimError(
            f"{submission.name} has a step of its own. Build it on `Submission` to see its cost."
        )
    settings = resolve_settings(algorithm.settings, as_namedtuple(configuration), workload, params)
    if first:
        model_state, batch = first
        settings = with_output_layers(settings, workload, params, model_state, batch)
    return configure(algorithm, workload, settings, layout_of(settings.sharding, params, mesh))


def official_trial(
    submission: LoadedSubmission, configuration: Configuration | None, facts: Facts
) -> OfficialTrial:
    """Sets a submission up on an official workload's shapes, without allocating any array."""
    workload = StandIn(facts)
    mesh = AbstractMesh((DEVICES,), (BATCH_AXIS,), axis_types=(AxisType.Auto,))
    config = official_config(submission, configuration, workload, workload.shapes, mesh)
    state = jax.eval_shape(init_state, config, workload.shapes)
    size = submission.own_batch_size(facts.name) or facts.batch_size
    settings = resolve_settings(
        config.submission.settings, as_namedtuple(configuration), workload, workload.shapes
    )
    return OfficialTrial(workload, config, settings, state, size)


def memory_of(trial: OfficialTrial, passes: int = 1, update_scratch: float = 0) -> Memory:
    """Estimates the memory from the baseline's compiled figures and the submission's arrays.

    `update_scratch` is the most that the update's own buffers take at once.
    """
    config = trial.config
    facts = trial.workload.facts
    params = trial.workload.shapes
    layout, swaps = config.layout, config.evaluates_other_weights
    whole, in_training = (
        _bytes(params, x) for x in (layout.for_evaluation(), layout.for_training())
    )
    state = _bytes(trial.state, layout.for_state(trial.state))
    held = state + whole + swaps * _bytes(params, layout.for_state(params))

    batch = facts.batch_bytes * trial.batch_size / facts.batch_size
    keeps_batches = facts.batches_on_devices and swaps and facts.has_statistics
    kept = batch * KEPT_BATCHES if keeps_batches else 0
    # With echoing, one more batch is on its way to or from the host.
    echoed = batch if trial.settings.echo_limit else 0
    resident = state + in_training + batch + kept + echoed
    # Split weights are gathered layer by layer, and only some of them are whole at the peak.
    gradient = _gradient_bytes(trial, passes, whole, resident) + whole / 2 * (in_training < whole)
    training = resident + max(gradient, whole + update_scratch)
    evaluation = held + facts.anchors["evaluation"]
    return Memory(
        pool=facts.pool_bytes,
        weights=whole,
        resident=resident,
        held=held,
        training=training,
        evaluation=evaluation,
    )


def _gradient_bytes(trial: OfficialTrial, passes: int, weights: int, resident: float) -> float:
    """Returns what the gradient's program allocates. All but the gradient grows with the batch."""
    facts, settings = trial.workload.facts, trial.settings
    anchors, parts = facts.anchors, settings.grad_accumulation_steps
    dropout = facts.default_dropout if settings.dropout_rate is None else settings.dropout_rate
    full = anchors["gradient" if dropout else "without_dropout"]
    if 0 < (settings.norm_batch_size or 0) < trial.batch_size / parts:
        full = anchors.get("norm_in_parts", full)  # cuDNN then fuses fewer kernels.
    fraction = trial.batch_size / facts.batch_size / parts
    # Accumulation keeps a sum of gradients, and a second pass keeps perturbed weights.
    copies = weights * ((parts > 1) + (passes > 1))
    if "half_batch" not in anchors:
        return weights + (full - weights) * fraction + copies
    # XLA recomputed activations to fit the full batch. It recomputes less if there is room.
    natural = weights + (anchors["half_batch"] - weights) * 2 * fraction + copies
    least = anchors["two_passes"] if passes > 1 else full + copies
    room = 3 * weights + full - resident  # The baseline holds its weights and two moments.
    return min(natural, max(least * max(fraction, 1), room))


def _bytes(tree: object, shardings: Shardings) -> int:
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(shardings), strict=True)
    return sum(math.prod(place.shard_shape(x.shape)) * x.dtype.itemsize for x, place in pairs)
