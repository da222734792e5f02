"""What the small workloads share. Each adds its data, its flax model and its figures."""

import abc
import copy
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from submissions import sharding

from .. import param_utils, spec
from .batches import Batch, ShuffledQueue, Split, in_order, size_of, take
from .data import DataFile

# Optimising the random-number code of each layer takes ten times as long as running it.
QUICK_COMPILE: dict[str, Any] = {"xla_backend_optimization_level": 0}
# What an object gains as it is used. It is neither pickled nor copied.
_RUN_TIME_STATE = (
    "metrics_logger",
    "_param_shapes",
    "_param_types",
    "_eval_iters",
    "_eval_batches",
    "_splits",
    "_set_by_loading",
    "_init",
    "_evaluate_batch",
)
_UNSET = object()


def _summed(per_example: jax.Array, mask: jax.Array | None) -> dict[str, jax.Array]:
    mask = jnp.ones(per_example.shape) if mask is None else mask.astype(per_example.dtype)
    if mask.ndim < per_example.ndim:  # One for each example, as padding gives, covers its tokens.
        mask = jnp.broadcast_to(mask[:, None], per_example.shape)
    masked = per_example * mask
    return {"summed": masked.sum(), "n_valid_examples": mask.sum(), "per_example": masked}


def _unshared(value: object) -> object:
    return copy.copy(value) if isinstance(value, (dict, list, set)) else value


class SmallWorkload(spec.Workload):
    """This is the base of the small workloads: a classifier, unless a subclass changes it.

    To change it, replace `_losses` and `_measure`.

    The model is called as `model(batch, train, update_batch_norm, dropout_rate)`. A method
    `_augment(examples, rng)`, if there is one, varies the examples of each training batch.
    """

    files: ClassVar[tuple[DataFile, ...]] = ()
    name: str | None = None  # For folders and tables.
    reference: str | None = None  # The text from which `builtin` makes the same workload again.
    model: nn.Module
    output_layer: str
    default_batch_size: int
    eval_period_steps: int
    default_dropout = 0.0
    higher_is_better = True
    packing = False  # Whether `_collate` mixes the examples, so that a row is no longer one.

    target_metric_name = "accuracy"
    loss_type = spec.LossType.SOFTMAX_CROSS_ENTROPY
    train_mean, train_stddev = 0.0, 1.0
    eval_period_time_sec = 1.0

    def __init__(self) -> None:
        # Our own models take a traced dropout rate. A subclass's might branch on it.
        self.traces_rates = self.is_ours()
        self._reset_run_time_state()

    @classmethod
    def is_ours(cls) -> bool:
        """Returns whether this package defines the class, as opposed to a user's subclass."""
        return cls.__module__.startswith(f"{__package__}.")

    def _reset_run_time_state(self) -> None:
        spec.Workload.__init__(self)
        self._splits: dict[str | None, dict[str, Split]] = {}
        # For each attribute that `_load` has set, its value before and after.
        self._set_by_loading: dict[str, tuple[object, object]] = {}
        self._eval_batches: dict[tuple[str, int, str], list[Batch]] = {}
        self._init = jax.jit(
            self._init_variables,
            out_shardings=sharding.replicated(),
            compiler_options=QUICK_COMPILE,
        )
        self._evaluate_batch = jax.jit(self._predict_and_measure)

    def __getstate__(self) -> dict[str, Any]:
        """Returns the attributes that define the workload, the same before and after its use."""
        attributes = dict(vars(self))
        for name, (before, after) in self._set_by_loading.items():
            if attributes.get(name) is after:
                attributes[name] = before
        return {
            name: value
            for name, value in attributes.items()
            if name not in _RUN_TIME_STATE and value is not _UNSET
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_run_time_state()

    def _can_share_data(self) -> bool:
        """Returns whether the loaded splits are sure to be those that a copy would load."""
        return self.is_ours() and bool(self.files)

    def __copy__(self) -> Self:
        """Returns an unused workload, whose attributes can be changed without touching this one."""
        keeps_data = self._can_share_data()
        state = vars(self) if keeps_data else self.__getstate__()
        twin = object.__new__(type(self))
        twin.__setstate__({name: _unshared(value) for name, value in state.items()})
        if keeps_data:
            twin._splits = dict(self._splits)
            twin._set_by_loading = dict(self._set_by_loading)
        return twin

    @abc.abstractmethod
    def _load(self, *contents: bytes) -> dict[str, Split]:
        """Makes the `train`, `validation` and `test` splits from the contents of `files`."""

    @abc.abstractmethod
    def example_batch(self, batch_size: int) -> Batch:
        """Returns zeros with a batch's shapes and dtypes, for tracing without the data."""

    def _collate(self, examples: Split) -> Batch:
        """Turns stacked examples into a batch."""
        return examples

    def splits(self, data_dir: str | None) -> dict[str, Split]:
        """Returns the splits by name, and loads them at the first call for a folder."""
        if data_dir not in self._splits:
            defined, before = self.__getstate__(), dict(vars(self))
            splits = self._load(*(file.read(data_dir) for file in self.files))
            for name, value in vars(self).items():
                if value is not before.get(name, _UNSET):
                    self._set_by_loading[name] = defined.get(name, _UNSET), value
            spread = np.linspace(0, size_of(splits["train"]) - 1, self.num_eval_train_examples)
            self._splits[data_dir] = {
                **splits,
                "eval_train": take(splits["train"], spread.astype(int)),
            }
        return self._splits[data_dir]

    def _build_input_queue(
        self,
        data_rng: spec.RandomState,
        split: str,
        data_dir: str,
        global_batch_size: int,
        cache: bool | None = None,
        repeat_final_dataset: bool | None = None,
        num_batches: int | None = None,
    ) -> Iterator[Batch]:
        examples = self.splits(data_dir)[split]
        if split == "train":
            seed = np.asarray(jax.random.key_data(data_rng)).tolist()
            return ShuffledQueue(
                examples,
                batch_size=global_batch_size,
                seed=seed,
                collate=self._collate,
                packing=self.packing,
                augment=getattr(self, "_augment", None),
            )
        batches = map(self._collate, in_order(examples, global_batch_size))
        return itertools.cycle(batches) if repeat_final_dataset else batches

    def _init_variables(self, rng: spec.RandomState) -> Mapping[str, object]:
        return self.model.init(rng, self.example_batch(1), False, False, 0.0)

    def init_model_fn(self, rng: spec.RandomState) -> spec.ModelInitState:
        """Returns the initial parameters and model state."""
        variables = dict(
            (self._init_variables if isinstance(rng, jax.core.Tracer) else self._init)(rng)
        )
        params = variables.pop("params")
        self._param_shapes = param_utils.jax_param_shapes(params)
        self._param_types = param_utils.jax_param_types(self._param_shapes)
        return params, variables or None

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        """Returns whether a top-level key of the parameters names the output layer."""
        return param_key == self.output_layer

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
        """Runs the model, and returns its outputs and its new state."""
        logits, new_state = self.model.apply(
            {"params": params, **(model_state or {})},
            augmented_and_preprocessed_input_batch,
            mode.name == "TRAIN",  # By name, so that the official enum works too.
            update_batch_norm,
            self.default_dropout if dropout_rate is None else dropout_rate,
            rngs={"dropout": rng},
            mutable=["batch_stats"],
        )
        return logits, new_state if model_state and update_batch_norm else model_state

    def loss_fn(
        self,
        label_batch: spec.Tensor,
        logits_batch: spec.Tensor,
        mask_batch: spec.Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, spec.Tensor]:
        """Returns a batch's summed loss, its count of valid examples and each one's loss."""
        return _summed(self._losses(label_batch, logits_batch, label_smoothing), mask_batch)

    def _losses(self, labels: jax.Array, logits: jax.Array, label_smoothing: float) -> jax.Array:
        targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), label_smoothing)
        return -jnp.sum(targets * jax.nn.log_softmax(logits), axis=-1)

    def _measure(
        self, logits: spec.Tensor, batch: Batch, params: spec.ParameterContainer
    ) -> dict[str, jax.Array]:
        """Returns the sums over one batch that `_summarize` needs besides the loss."""
        correct = logits.argmax(-1) == batch["targets"]
        return {"accuracy": _summed(correct, batch["weights"])["summed"]}

    def _summarize(self, measured: dict[str, np.ndarray]) -> dict[str, float]:
        """Returns a split's metrics, from its batches' measures stacked along a new first axis."""
        count = measured.pop("count").sum(dtype=float)
        return {name: float(sums.sum(dtype=float) / count) for name, sums in measured.items()}

    def _predict_and_measure(
        self,
        params: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        batch: Batch,
        rng: spec.RandomState,
    ) -> dict[str, jax.Array]:
        logits, _ = self.model_fn(params, batch, model_state, spec.ForwardPassMode.EVAL, rng, False)
        loss = self.loss_fn(batch["targets"], logits, batch["weights"])
        return {
            "loss": loss["summed"],
            "count": loss["n_valid_examples"],
            **self._measure(logits, batch, params),
        }

    def _eval_model_on_split(
        self,
        split: str,
        num_examples: int,
        global_batch_size: int,
        params: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        rng: spec.RandomState,
        data_dir: str,
        global_step: int = 0,
    ) -> dict[str, float]:
        size = math.ceil(global_batch_size / jax.device_count()) * jax.device_count()
        if (key := (split, size, data_dir)) not in self._eval_batches:
            batches = list(self._build_input_queue(rng, split, data_dir, size))
            self._eval_batches[key] = jax.device_put(batches, sharding.batch_sharded())
        evaluate = functools.partial(self._evaluate_batch, params, model_state, rng=rng)
        measured = [jax.device_get(evaluate(batch)) for batch in self._eval_batches[key]]
        return self._summarize(jax.tree.map(lambda *parts: np.stack(parts), *measured))

    def _meets(self, value: float, target: float) -> bool:
        return value >= target if self.higher_is_better else value <= target

    def has_reached_validation_target(self, eval_result: dict[str, float]) -> bool:
        """Returns whether an evaluation meets the validation target."""
        value = eval_result[f"validation/{self.target_metric_name}"]
        return self._meets(value, self.validation_target_value)

    def has_reached_test_target(self, eval_result: dict[str, float]) -> bool:
        """Returns whether an evaluation meets the test target."""
        return self._meets(eval_result[f"test/{self.target_metric_name}"], self.test_target_value)
