"""The trial: the weights that the runner evaluates, where they are not those that train."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np

from ..optim.dtypes import cast_like, exact
from .averaging import average_of
from .batch_norm import has_statistics, statistics_of, with_statistics
from .gradients import Objective, align
from .layout import Layout
from .programs import own_copy
from .state import Carry, TrainState, Weights
from .step_config import StepConfig
from .workload import Batch, ModelState, Params

# Keeping one batch in four holds the cost of the extra forward passes to about a twelfth of
# training, however often the runner evaluates.
_BATCH_STRIDE = 4
KEPT_BATCHES = 8
# On one device. Eight of the official speech batches take 1.3 GB of each of four.
_KEPT_DEVICE_BYTES = 2**31
_ROUNDINGS = 4  # More than the update of a running average and its inversion have between them.


def evaluates_other_weights(config: StepConfig) -> bool:
    averages = config.static_settings.weight_average != "none"
    return averages or config.algorithm.eval_params is not None


class EvaluationWeights:
    """Makes an average, or an algorithm's `eval_params`, ready for the runner to evaluate.

    They get batch-norm statistics of their own, from batches that training has just seen.
    """

    def __init__(self, config: StepConfig) -> None:
        self._differ = evaluates_other_weights(config)
        self._needs_batches: bool | None = None
        self._batches: collections.deque[tuple[Batch, jax.Array]] = collections.deque()

    def remember(
        self, model_state: ModelState, batch: Batch, rng: jax.Array, global_step: int
    ) -> None:
        """Keeps some of the batches since the last evaluation, each with its step's random key."""
        if self._needs_batches is None:
            self._needs_batches = self._differ and has_statistics(model_state)
        if not self._needs_batches or (self._batches and global_step % _BATCH_STRIDE):
            return
        self._batches.append((batch, rng))
        on_devices = (x for x in jax.tree.leaves(batch) if isinstance(x, jax.Array))
        size = sum(x.addressable_data(0).nbytes for x in on_devices)
        while len(self._batches) > min(KEPT_BATCHES, max(_KEPT_DEVICE_BYTES // max(size, 1), 1)):
            self._batches.popleft()

    def weights(self, config: StepConfig, training: Carry) -> Weights | None:
        """Gives `None` if the training weights serve. It forgets its batches, as a resume would."""
        if not self._differ:
            return None
        weights_of, add_batch = jitted(jax.tree.structure(config), config.layout)
        params, model_state = weights_of(config, *training[:2]), training.model_state
        count = jax.device_put(np.float32(0), config.layout.replicated)
        while self._batches:
            batch, rng = self._batches.popleft()
            model_state, count = add_batch(config, params, model_state, batch, rng, count)
        return Weights(params, model_state)


@functools.lru_cache(maxsize=16)
def jitted(config_structure: jax.tree_util.PyTreeDef, layout: Layout) -> list[jax.stages.Wrapped]:
    replicated, weights = layout.replicated, layout.for_evaluation()
    return [
        jax.jit(own_copy(evaluation_weights), out_shardings=weights),
        jax.jit(
            own_copy(add_statistics),
            in_shardings=(replicated, weights, replicated, layout.batch, replicated, replicated),
            out_shardings=replicated,
        ),
    ]


def evaluation_weights(config: StepConfig, state: TrainState, params: Params) -> Params:
    """They are copies, since the next step frees them."""
    if average := average_of(config.settings, config.timeline.horizon):
        weights = average.value(state["average"], state["step"])
    else:
        weights = exact(params, state["remainder"])
        weights = config.algorithm.result(config.settings, state["optimizer"], weights)
    return jax.tree.map(jnp.copy, cast_like(weights, params))


def add_statistics(
    config: StepConfig,
    params: Params,
    model_state: ModelState,
    batch: Batch,
    rng: jax.Array,
    count: jax.Array,
) -> tuple[ModelState, jax.Array]:
    """Given the mean statistics of `count` batches, returns those with one batch more.

    A model offers only `new = m * old + (1 - m) * batch's`, with a momentum `m` that it keeps to
    itself and that may be 0.999. But `m` is the derivative of `new` by `old`, so one forward pass
    yields the batch's own statistics.
    """
    objective = Objective(config.workload, config.settings)

    def run(statistics: dict[str, jax.Array]) -> tuple[dict[str, jax.Array], jax.Array]:
        logits, new_state = objective.forward(
            params, batch, with_statistics(model_state, statistics), rng
        )
        return statistics_of(align(model_state, new_state)[1]), objective.loss(logits, batch)[1]

    old = statistics_of(model_state)
    new, momenta, n_valid = jax.jvp(run, (old,), (jax.tree.map(jnp.ones_like, old),), has_aux=True)
    good = (n_valid > 0) & jnp.array([jnp.isfinite(x).all() for x in new.values()]).all()
    blended = {}
    for name, momentum in momenta.items():
        value = old[name] + (new[name] - old[name]) / ((1 - momentum) * (count + 1))
        # Rounding must not turn a variance of 0 negative, so what lies within its error is 0.
        error = _ROUNDINGS * jnp.finfo(value.dtype).eps * old[name] / (1 - momentum)
        value = jnp.where((-error <= value) & (value < 0), 0, value)
        blended[name] = jnp.where(good & (momentum < 1), value, old[name])
    return with_statistics(model_state, blended), jnp.where(good, count + 1, count)
