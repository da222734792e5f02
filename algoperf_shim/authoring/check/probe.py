"""The probe is a tiny workload that records how it is called."""

import collections
import itertools
from collections.abc import Collection, Iterator
from types import ModuleType

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ... import spec
from ...runner.plan.search_space import Configuration
from ...runner.trial.calls import Calls
from ...runner.trial.progress import Progress
from ...workloads.base import SmallWorkload
from ...workloads.batches import Batch

_ROWS, _CLASSES = 64, 12


class _Model(nn.Module):
    @nn.compact
    def __call__(
        self, batch: Batch, train: bool, update_batch_norm: bool, dropout_rate: float
    ) -> jax.Array:
        x = nn.Conv(3, (2, 2), padding="VALID", use_bias=False)(batch["inputs"])
        x = jnp.tanh(nn.BatchNorm(not update_batch_norm, momentum=0.9)(x)).reshape(len(x), -1)
        # A deterministic stand-in for dropout, so that a run is the same on any number of devices.
        x = jnp.tanh(nn.Dense(12)(x)) * (1 - dropout_rate if train else 1)
        return nn.Dense(_CLASSES)(x)


def batch_at(step: int) -> Batch:
    """Returns the probe's batch for a step.

    Its masked rows lie at the end, so that a mean of the devices' means comes out wrong.
    """
    rng = np.random.default_rng(step)
    return {
        "inputs": rng.normal(size=(_ROWS, 3, 3, 3)).astype(np.float32),
        "targets": rng.integers(_CLASSES, size=_ROWS).astype(np.int32),
        "weights": (np.arange(_ROWS) < _ROWS - 14).astype(np.float32),
    }


class Probe(SmallWorkload):
    """The probe is a tiny workload that records the arguments that a submission passes to it.

    It has the step hint and the time budget of the shortest official workload.
    """

    model = _Model()
    output_layer = "Dense_1"
    step_hint, max_allowed_runtime_sec = 10_666, 8915
    validation_target_value = test_target_value = 1.0
    num_train_examples = num_eval_train_examples = num_validation_examples = _ROWS
    num_test_examples = eval_batch_size = default_batch_size = _ROWS

    def __init__(self) -> None:
        super().__init__()
        self.received: dict[str, set[float]] = collections.defaultdict(set)
        self.gradient_modes: set[bool] = set()  # `update_batch_norm`, wherever a gradient is taken.

    def _load(self, *contents: bytes) -> dict[str, Batch]:
        return dict.fromkeys(("train", "validation", "test"), batch_at(0))

    def example_batch(self, batch_size: int) -> Batch:
        """Returns a batch of the right shapes and dtypes, for tracing without the data."""
        return {name: values[:batch_size] for name, values in batch_at(0).items()}

    def _note(self, key: str, value: float) -> None:
        jax.debug.callback(lambda x: self.received[key].add(float(x)), jnp.float32(value))

    def model_fn(
        self,
        params: spec.ParameterContainer,
        augmented_and_preprocessed_input_batch: Batch,
        model_state: spec.ModelAuxiliaryState,
        mode: spec.ForwardPassMode,
        rng: spec.RandomState,
        update_batch_norm: bool,
        dropout_rate: float | None = None,
    ) -> tuple[spec.Tensor, spec.ModelAuxiliaryState]:
        """Runs the model, and records the dropout rate and the batch-norm mode of each gradient."""

        @jax.custom_jvp
        def watched(logits: jax.Array) -> jax.Array:
            return logits

        @watched.defjvp
        def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
            self.gradient_modes.add(bool(update_batch_norm))
            return primals[0], tangents[0]

        if dropout_rate is not None and mode.name == "TRAIN":
            self._note("dropout_rate", dropout_rate)
        batch = augmented_and_preprocessed_input_batch
        logits, state = super().model_fn(
            params, batch, model_state, mode, rng, update_batch_norm, dropout_rate
        )
        return watched(logits), state

    def _losses(self, labels: jax.Array, logits: jax.Array, label_smoothing: float) -> jax.Array:
        self._note("label_smoothing", label_smoothing)
        return super()._losses(labels, logits, label_smoothing)


class ProbeTrial(Calls):
    """Runs a trial on the probe, always with the same initial weights, batches and keys."""

    def __init__(
        self, module: ModuleType, probe: Probe, configuration: Configuration | None
    ) -> None:
        model_rng, optimizer_rng = jax.random.split(jax.random.PRNGKey(0))
        super().__init__(module, probe, configuration, model_rng, optimizer_rng)
        self.step = 0
        self.queue: Iterator[Batch] = map(batch_at, itertools.count())

    def train(self, steps: int, evaluate_after: Collection[int] = ()) -> "ProbeTrial":
        """Takes so many steps, prepares to evaluate after those listed, and returns itself."""
        for _ in range(steps):
            batch = self.data_selection(self.queue, self.step, self._key())
            self.update_params(batch, self.step, self._key(), Progress().train_state)
            jax.block_until_ready(self.params)
            self.step += 1
            if self.step in evaluate_after:
                self.evaluated()
        return self

    def evaluated(self) -> "ProbeTrial":
        """Prepares the weights for an evaluation, and returns itself."""
        self.prepare_for_eval(self.step, self._key())
        return self

    def _key(self) -> np.ndarray:
        return np.array([0, self.step], np.uint32)


def flat(tree: object) -> np.ndarray:
    """Returns all leaves of a tree as one float64 vector."""
    return np.asarray(ravel_pytree(jax.device_get(tree))[0], np.float64)
