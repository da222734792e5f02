"""`make_workload`, and the workload that it makes."""

import functools
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import FlaxError

from submissions import sharding

from ... import param_utils, spec
from ...errors import ShimError
from ..base import QUICK_COMPILE, SmallWorkload
from ..batches import Batch, Split, size_of, take
from ..names import check_name
from .arrays import shapes_of
from .calling import ForwardPass
from .criteria import Criteria, Measure, check_labels, criteria_of, summed, widened
from .dataset import Dataset, read_dataset
from .models import Functions, functions_of
from .single_examples import check_not_sequences

_BATCH_SIZE, _EPOCHS, _FEWEST_STEPS, _EVALUATIONS = 64, 10, 1000, 20
_ODD_SIZE = 7919  # A batch size to trace with, which shows where the batch's axis goes.


def make_workload(
    model: Any,
    loss: Measure,
    data: Any,
    *,
    name: str | None = None,
    validation: Any = 0.1,
    test: Any = None,
    metric: str | Measure | None = None,
    higher_is_better: bool | None = None,
    target: float | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    seconds: float = 3600,
    eval_period_steps: int | None = None,
    roles: Mapping[str, str] | None = None,
) -> spec.Workload:
    """Returns a workload. Pass it to the API, or define it in a file and pass the file.

    Args:
        model: A linen, NNX or Equinox module; a function that makes one from a key, so that each
            seed starts from other weights; or the pair `(init, apply)`.
        loss: `loss(outputs, targets)` gives a value for each example, or for each token.
        data: `(inputs, targets)`, perhaps with weights third, or a dict of them. Or else an
            iterator of such batches, or a function that makes one.
        name: What folders and tables call the object. A file's workload is named after the file.
        validation: The fraction or the number of examples to hold out, or data of its own.
        test: Data that is evaluated too, and has no target.
        metric: "accuracy", "loss", or a function like `loss`. By default it is the accuracy of a
            classifier, and else the loss.
        higher_is_better: Needed if `metric` is a function.
        target: The validation metric that ends a trial. Without it, a trial takes all its steps.
        batch_size: It replaces the submission's. By default it is the iterator's, or else 64.
        steps: The step hint, at which `run` stops. By default ten epochs, and at least 1,000.
        seconds: The time budget.
        eval_period_steps: By default a twentieth of `steps`.
        roles: Overrides of the parameters' roles, by path pattern.
    """
    if name is not None:
        check_name(name)
    counts = {"batch_size": batch_size, "steps": steps, "eval_period_steps": eval_period_steps}
    for argument, count in counts.items():
        if count is not None and not (isinstance(count, numbers.Integral) and count > 0):
            raise ShimError(f"{argument} is {count!r}. Give a whole number above 0.")
    if not (isinstance(seconds, numbers.Real) and seconds > 0):
        raise ShimError(f"seconds is {seconds!r}. Give a number above 0.")
    if target is not None and not (isinstance(target, numbers.Real) and math.isfinite(target)):
        raise ShimError(f"target is {target!r}. Give a value of the metric, or None.")

    dataset = read_dataset(data, validation, test, needs_length=steps is None)
    train = dataset.splits["train"]
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((_ODD_SIZE, *x.shape[1:]), x.dtype), train)
    functions, outputs = _traced(model, example=_first_inputs(dataset), inputs=batch["inputs"])
    criteria = criteria_of(loss, metric, higher_is_better, outputs, batch)
    for split in dataset.splits.values():
        check_labels(loss, outputs, split)
    if dataset.stream:
        check_not_sequences(functions, train["inputs"])
        dataset.stream.check = functools.partial(check_labels, loss, outputs)

    workload = MadeWorkload(functions=functions, criteria=criteria, dataset=dataset, target=target)
    workload.name = name or "workload"
    workload.chosen_batch_size = batch_size or dataset.batch_size
    size = int(workload.chosen_batch_size or _BATCH_SIZE)
    workload.default_batch_size = workload.eval_batch_size = size
    hint = int(steps or max(_EPOCHS * dataset.length // size, _FEWEST_STEPS))
    workload.step_hint = workload.max_global_steps = hint
    workload.eval_period_steps = int(eval_period_steps or max(hint // _EVALUATIONS, 1))
    workload.max_allowed_runtime_sec = float(seconds)
    workload.roles = dict(roles or {})
    return workload


def _first_inputs(dataset: Dataset) -> spec.Tensor:
    """Returns the small batch on which the model is initialised."""
    return take(dataset.splits["train"], np.zeros(2, int))["inputs"]


def _traced(model: Any, example: spec.Tensor, inputs: spec.Tensor) -> tuple[Functions, Any]:
    """Returns a model's functions and its output shapes, or refuses a model that can't train."""
    key = jax.random.PRNGKey(0)
    try:
        functions = functions_of(model)
        params, state = jax.eval_shape(lambda key: functions.init(key, example), key)
        forward_pass = ForwardPass(True, key)
        outputs, _ = jax.eval_shape(
            lambda p, s, x: functions.apply(p, s, x, forward_pass), params, state, inputs
        )
    except (TypeError, ValueError, IndexError, FlaxError) as error:
        shapes = ", ".join(str(shape[1:]) for shape in shapes_of(inputs).values())
        reason = str(error).replace(str(_ODD_SIZE), "batch")
        raise ShimError(
            f"The model fails on examples of shape {shapes}, with {type(error).__name__}: {reason}"
            "\nThe first axis of each array must count the examples, in a source's items too."
        ) from error
    leaves = jax.tree.leaves(params)
    if not leaves or not all(jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in leaves):
        raise ShimError("The model needs parameters, and all of them must be floating arrays.")
    return functions, outputs


class MadeWorkload(SmallWorkload):
    """This is the workload that `make_workload` returns."""

    chosen_batch_size: int | None
    max_global_steps: int
    roles: dict[str, str]
    # Each instance has its own.
    validation_target_value = test_target_value = max_allowed_runtime_sec = math.inf
    num_train_examples = num_eval_train_examples = num_validation_examples = 0
    num_test_examples: int | None = None
    eval_batch_size = step_hint = 0

    def __init__(
        self, functions: Functions, criteria: Criteria, dataset: Dataset, target: float | None
    ) -> None:
        super().__init__()
        self.traces_rates = False  # The model and the loss are the user's.
        self._functions = functions
        self._criteria, self.dataset = criteria, dataset
        self.smooths_labels = criteria.smooths
        self.loss_type, self.target_metric_name = criteria.loss_type, criteria.target_metric
        self.higher_is_better = criteria.higher_is_better
        never = math.inf if self.higher_is_better else -math.inf
        self.validation_target_value = never if target is None else float(target)
        self.test_target_value = self.validation_target_value
        sizes = {name: size_of(split) for name, split in dataset.splits.items()}
        self.num_train_examples, self.num_validation_examples = dataset.length, sizes["validation"]
        self.num_eval_train_examples = min(sizes["train"], sizes["validation"])
        self.num_test_examples = sizes.get("test")

    def _load(self, *contents: bytes) -> dict[str, Split]:
        return self.dataset.splits

    def example_batch(self, batch_size: int) -> Batch:
        """Returns a batch of the right shapes and dtypes, for tracing without the data."""
        train = self.dataset.splits["train"]
        return jax.tree.map(lambda x: np.zeros((batch_size, *x.shape[1:]), x.dtype), train)

    def _build_input_queue(
        self,
        data_rng: spec.RandomState,
        split: str,
        data_dir: str,
        global_batch_size: int,
        *args: Any,
        **kwargs: Any,
    ) -> Iterator[Batch]:
        if split == "train" and (stream := self.dataset.stream):
            seed = np.asarray(jax.random.key_data(data_rng)).tolist()
            return stream.batches(global_batch_size, seed, self.dataset.held_out)
        return super()._build_input_queue(
            data_rng, split, data_dir, global_batch_size, *args, **kwargs
        )

    def _reset_run_time_state(self) -> None:
        super()._reset_run_time_state()
        self._init = jax.jit(self._new_model, compiler_options=QUICK_COMPILE)

    def _new_model(self, rng: spec.RandomState) -> spec.ModelInitState:
        return self._functions.init(rng, _first_inputs(self.dataset))

    def init_model_fn(self, rng: spec.RandomState) -> spec.ModelInitState:
        """Returns the initial parameters and model state."""
        needs_no_jit = self._functions.has_weights or isinstance(rng, jax.core.Tracer)
        params, state = self._new_model(rng) if needs_no_jit else self._init(rng)
        self._param_shapes = param_utils.jax_param_shapes(params)
        self._param_types = param_utils.jax_param_types(self._param_shapes)
        if isinstance(rng, jax.core.Tracer):
            return params, state
        return jax.device_put(jax.device_get((params, state)), sharding.replicated())

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        """Returns false, since the plugin finds the output layer from a trace."""
        return False  # The roles find the head by themselves.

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
        inputs = jax.tree.map(jnp.asarray, augmented_and_preprocessed_input_batch["inputs"])
        forward_pass = ForwardPass(mode.name == "TRAIN", rng, dropout_rate)
        outputs, new_state = self._functions.apply(params, model_state, inputs, forward_pass)
        return outputs, new_state if update_batch_norm else model_state

    def loss_fn(
        self,
        label_batch: spec.Tensor,
        logits_batch: spec.Tensor,
        mask_batch: spec.Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, spec.Tensor]:
        """Returns a batch's summed loss, its count of valid examples and each one's loss."""
        losses = self._criteria.loss(widened(logits_batch), label_batch, label_smoothing)
        return summed(losses, mask_batch)

    def _predict_and_measure(
        self,
        params: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        batch: Batch,
        rng: spec.RandomState,
    ) -> dict[str, jax.Array]:
        """Returns each measure's sum and count. One may count tokens, and another examples."""
        outputs, _ = self.model_fn(
            params, batch, model_state, spec.ForwardPassMode.EVAL, rng, False
        )
        targets, weights = batch["targets"], batch["weights"]
        sums = {"loss": self.loss_fn(targets, outputs, weights)}
        for name, metric in self._criteria.metrics.items():
            sums[name] = summed(metric(widened(outputs), targets), weights)
        return {name: jnp.stack([s["summed"], s["n_valid_examples"]]) for name, s in sums.items()}

    def _summarize(self, measured: dict[str, np.ndarray]) -> dict[str, float]:
        return {name: float(np.divide(*x.sum(0, dtype=float))) for name, x in measured.items()}

    def has_reached_test_target(self, eval_result: dict[str, float]) -> bool:
        """Returns true, since the test data has no target."""
        return True
