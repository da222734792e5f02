"""Makes the weights that the runner evaluates, where they are not those that train."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np

from ...optim.dtypes import compensated
from ...optim.trees import cast_like
from ..checkpoint import Weights
from ..layout import Layout
from ..step import Carry, TrainState, releasable
from ..step_config import StepConfig
from ..workload import Batch, ModelState, Params, align_model_states
from .batches import has_statistics, statistics_of, with_statistics

# Keeping one batch in four holds the cost of the extra forward passes to about a twelfth of
# training, however often the runner evaluates.
_BATCH_STRIDE = 4
KEPT_BATCHES = 8
# On one device. Eight of the official speech batches take 1.3 GB of each of four.
_KEPT_DEVICE_BYTES = 2**31
_ROUNDINGS = 4  # A bound on the roundings in one update of a running average and its inversion.


class EvaluationWeights:
    """Makes an average, or an algorithm's `eval_params`, ready for the runner to evaluate.

    They get batch-norm statistics of their own, from batches that training has just seen.
    """

    def __init__(self, config: StepConfig) -> None:
        self._config = config
        self._needs_batches: bool | None = None
        self._batches: collections.deque[tuple[Batch, jax.Array]] = collections.deque()

    def remember(
        self, model_state: ModelState, batch: Batch, rng: jax.Array, global_step: int
    ) -> None:
        """Keeps some of the batches since the last evaluation, each with its step's random key."""
        if self._needs_batches is None:
            self._needs_batches = has_statistics(model_state)
        if not self._needs_batches or (self._batches and global_step % _BATCH_STRIDE):
            return
        self._batches.append((batch, rng))
        on_devices = (x for x in jax.tree.leaves(batch) if isinstance(x, jax.Array))
        size = sum(x.addressable_data(0).nbytes for x in on_devices)
        while len(self._batches) > min(KEPT_BATCHES, max(_KEPT_DEVICE_BYTES // max(size, 1), 1)):
            self._batches.popleft()

    def weights(self, training: Carry) -> Weights:
        """Returns the weights to evaluate. It forgets its batches, as a resume would."""
        config = self._config
        weights_of, add_batch = jitted(jax.tree.structure(config), config.layout)
        params = weights_of(config, training.state, training.params)
        model_state = training.model_state
        count = jax.device_put(np.float32(0), config.layout.replicated)
        while self._batches:
            batch, rng = self._batches.popleft()
            model_state, count = add_batch(config, params, model_state, batch, rng, count)
        return Weights(params, model_state)


@functools.lru_cache(maxsize=16)
def jitted(config_structure: jax.tree_util.PyTreeDef, layout: Layout) -> list[jax.stages.Wrapped]:
    """Returns the jits of `evaluation_weights` and `add_statistics`."""
    replicated, weights, batch = layout.replicated, layout.for_evaluation(), layout.batch_sharded
    return [
        jax.jit(releasable(evaluation_weights), out_shardings=weights),
        jax.jit(
            releasable(add_statistics),
            in_shardings=(replicated, weights, replicated, batch, replicated, replicated),
            out_shardings=replicated,
        ),
    ]


def evaluation_weights(config: StepConfig, state: TrainState, params: Params) -> Params:
    """Returns copies, since the next step frees them."""
    if "average" in state:
        from .averaging import average_of

        weights = average_of(config).value(state["average"], state["step"])
    else:
        assert config.submission.eval_params is not None
        weights = compensated(params, state.get("remainder"))
        weights = config.submission.eval_params(config.settings, state["optimizer"], weights)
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
    objective = config.objective

    def run(statistics: dict[str, jax.Array]) -> tuple[dict[str, jax.Array], jax.Array]:
        logits, new_state = objective.forward(
            params, batch, with_statistics(model_state, statistics), rng
        )
        _, new_state = align_model_states(model_state, new_state)
        return statistics_of(new_state), objective.loss(logits, batch)[1]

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
