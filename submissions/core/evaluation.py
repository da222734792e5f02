"""The trial: the weights that the runner evaluates, where they are not those that train."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np

from ..optim.dtypes import cast_like, exact
from .averaging import average_of
from .gradients import Objective, align
from .layout import Layout
from .state import Carry, Swap, TrainState, Weights
from .step import own_copy
from .step_config import StepConfig
from .workload import Batch, ModelState, Params

_STATISTIC = re.compile(r"mean|var", re.IGNORECASE)
# Keeping one batch in four holds the cost of the extra forward passes to about a twelfth of
# training, however often the runner evaluates.
_BATCH_STRIDE = 4
KEPT_BATCHES = 8
# On one device. Eight of the largest official batches take 1.3 GB of each of four, or none at all
# if they come as NumPy arrays, as those with batch norm do.
_KEPT_DEVICE_BYTES = 2**31


class EvaluationWeights:
    """Swaps an average, or an algorithm's `eval_params`, in for the training weights and out again.

    The runner saves the weights that it evaluates, and passes them to the next step. So meanwhile
    the training weights wait in the state, and they come back bit for bit. The evaluated weights
    get batch-norm statistics of their own, from batches that training has just seen.
    """

    def __init__(self, config: StepConfig, model_state: ModelState) -> None:
        averages = config.static_settings.weight_average != "none"
        self._layout = layout = config.layout
        self._differ = averages or config.algorithm.eval_params is not None
        self._needs_batches = self._differ and has_statistics(model_state)
        self._batches: collections.deque[tuple[Batch, jax.Array]] = collections.deque()
        with jax.ensure_compile_time_eval():
            self._no, self._yes = jax.device_put((np.False_, np.True_), layout.replicated)

    def for_runner(self, carry: Carry) -> Carry:
        """Gives a step's result the keys that a checkpoint has.

        "held" refers to the training weights' own buffers here, so it takes no memory.
        """
        return _with_swap(carry, carry, self._no) if self._differ else carry

    def for_step(self, carry: Carry) -> Carry:
        """Undoes `for_runner`."""
        if not self._differ:
            return carry
        state = carry.state.copy()
        del state["swap"]
        return carry._replace(state=state)

    def remember(self, batch: Batch, rng: jax.Array, global_step: int) -> None:
        """Keeps some of the batches since the last evaluation, each with its step's random key."""
        if not self._needs_batches or (self._batches and global_step % _BATCH_STRIDE):
            return
        self._batches.append((batch, rng))
        on_devices = (x for x in jax.tree.leaves(batch) if isinstance(x, jax.Array))
        size = sum(x.addressable_data(0).nbytes for x in on_devices)
        while len(self._batches) > min(KEPT_BATCHES, max(_KEPT_DEVICE_BYTES // max(size, 1), 1)):
            self._batches.popleft()

    def swap_in(self, config: StepConfig, carry: Carry) -> Carry:
        """Returns what to evaluate. It forgets its batches, as a resumed run would have."""
        if not self._differ or _is_swapped_in(carry.state):
            return carry
        training, layout = self.for_step(carry), self._layout
        weights_of, add_batch = _jitted(jax.tree.structure(config), layout)
        params = weights_of(config, training.state, training.params)
        model_state, count = carry.model_state, jax.device_put(np.float32(0), layout.replicated)
        while self._batches:
            batch, rng = self._batches.popleft()
            model_state, count = add_batch(config, params, model_state, batch, rng, count)
        swapped = _with_swap(Carry(training.state, params, model_state), training, self._yes)
        state = jax.device_put(swapped.state, layout.for_state(swapped.state))
        return swapped._replace(state=state)

    def swap_out(self, carry: Carry) -> Carry:
        """Returns the training weights, whether or not others were swapped in."""
        if not (self._differ and _is_swapped_in(carry.state)):
            return carry
        return Carry(carry.state, **carry.state["swap"]["held"])


def _is_swapped_in(state: TrainState) -> bool:
    return bool(state["swap"]["evaluating"])


def _with_swap(carry: Carry, training: Carry, evaluating: jax.Array) -> Carry:
    state = carry.state.copy()
    held = Weights(params=training.params, model_state=training.model_state)
    state["swap"] = Swap(evaluating=evaluating, held=held)
    return carry._replace(state=state)


@functools.lru_cache(maxsize=16)
def _jitted(config_structure: jax.tree_util.PyTreeDef, layout: Layout) -> list[jax.stages.Wrapped]:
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
    if average := average_of(config.settings, config.timeline.horizon):
        return cast_like(average.value(state["average"], state["step"]), params)
    weights = exact(params, state.get("remainder"))
    return cast_like(config.algorithm.result(config.settings, state["optimizer"], weights), params)


def has_statistics(model_state: ModelState) -> bool:
    return bool(_statistics(model_state))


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
            params, batch, _replaced(model_state, statistics), rng
        )
        return _statistics(align(model_state, new_state)[1]), objective.loss(logits, batch)[1]

    old = _statistics(model_state)
    new, momenta, n_valid = jax.jvp(run, (old,), (jax.tree.map(jnp.ones_like, old),), has_aux=True)
    good = (n_valid > 0) & jnp.array([jnp.isfinite(x).all() for x in new.values()]).all()
    blended = {}
    for name, momentum in momenta.items():
        value = old[name] + (new[name] - old[name]) / ((1 - momentum) * (count + 1))
        value = jnp.maximum(value, 0) if _is_variance(name) else value  # Rounding can undershoot.
        blended[name] = jnp.where(good & (momentum < 1), value, old[name])
    return _replaced(model_state, blended), jnp.where(good, count + 1, count)


def _statistics(model_state: ModelState) -> dict[str, jax.Array]:
    return {
        jax.tree_util.keystr(path): leaf
        for path, leaf in jax.tree.leaves_with_path(model_state)
        if _STATISTIC.search(jax.tree_util.keystr(path[-1:]))
    }


def _replaced(model_state: ModelState, statistics: dict[str, jax.Array]) -> ModelState:
    return jax.tree.map_with_path(
        lambda path, leaf: statistics.get(jax.tree_util.keystr(path), leaf), model_state
    )


def _is_variance(name: str) -> bool:
    return _STATISTIC.findall(name)[-1].lower() == "var"
