"""The names of the official `algoperf.spec`, with the same meanings, for JAX alone."""

import abc
import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import jax

Tensor = Any
RandomState = Any
Hyperparameters = Any
OptimizerState = Any
ModelAuxiliaryState = Any
ParameterContainer = Any
ParameterShapeTree = Any
ParameterTypeTree = Any
ParameterKey = str
Timing = int
Steps = int
ModelInitState = tuple[ParameterContainer, ModelAuxiliaryState]
UpdateReturn = tuple[OptimizerState, ParameterContainer, ModelAuxiliaryState]
InitOptimizerFn = Callable[..., OptimizerState]
UpdateParamsFn = Callable[..., UpdateReturn]
PrepareForEvalFn = Callable[..., UpdateReturn]
DataSelectionFn = Callable[..., dict[str, Tensor]]


class MetricsLogger(Protocol):
    """A metrics logger receives the rows that a submission logs."""

    def append_scalar_metrics(self, metrics: dict[str, float], global_step: int, /) -> None:
        """Logs these metrics for a step."""


class LossType(enum.Enum):
    """These are the families of loss that a workload may declare."""

    SOFTMAX_CROSS_ENTROPY = 0
    SIGMOID_CROSS_ENTROPY = 1
    MEAN_SQUARED_ERROR = 2
    CTC_LOSS = 3
    MEAN_ABSOLUTE_ERROR = 4


class ForwardPassMode(enum.Enum):
    """A forward pass is either for training or for evaluation."""

    TRAIN = 0
    EVAL = 1


class ParameterType(enum.Enum):
    """These are the kinds of parameter that the official workloads tell apart."""

    WEIGHT = 0
    BIAS = 1
    CONV_WEIGHT = 2
    BATCH_NORM_SCALE = 3
    BATCH_NORM_BIAS = 4
    LAYER_NORM_SCALE = 5
    LAYER_NORM_BIAS = 6
    EMBEDDING = 7
    ATTENTION_Q = 8
    ATTENTION_K = 9
    ATTENTION_V = 10
    ATTENTION_OUT = 11
    ATTENTION_QKV = 12
    ATTENTION_KV = 13
    ATTENTION_BIAS = 14


@dataclasses.dataclass
class ShapeTuple:
    """This wraps a shape, so that pytree functions treat it as one leaf."""

    shape_tuple: tuple[int, ...]


Shape = tuple[int, ...] | ShapeTuple


class TrainingCompleteError(Exception):
    """Raised by `update_params` to end the trial with one last evaluation."""


def _required(doc: str) -> Any:
    """An abstract property. A subclass may supply a property or a plain class attribute."""

    def getter(self: object) -> object:
        raise NotImplementedError

    return property(abc.abstractmethod(getter), doc=doc)


class Workload(abc.ABC):
    """A workload defines a model, its data, its loss and its targets."""

    target_metric_name: str = _required("The metric that the targets refer to.")
    validation_target_value: float = _required("The value that ends the scored time.")
    test_target_value: float = _required("A trial goes on until this is met as well.")
    loss_type: LossType = _required("The family of the loss.")
    num_train_examples: int = _required("Examples in the training split.")
    num_eval_train_examples: int = _required("Training examples that an evaluation reads.")
    num_validation_examples: int = _required("Examples in the validation split.")
    num_test_examples: int | None = _required("Examples in the test split, if there is one.")
    eval_batch_size: int = _required("Examples in one evaluation batch.")
    train_mean: Tensor = _required("Mean of the raw training inputs.")
    train_stddev: Tensor = _required("Standard deviation of the raw training inputs.")
    max_allowed_runtime_sec: float = _required("The time budget under external tuning.")
    eval_period_time_sec: float = _required("Wall-clock time between evaluations.")
    step_hint: int = _required("About how many steps the baseline takes within the budget.")

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._param_shapes: ParameterShapeTree = None
        self._param_types: ParameterTypeTree = None
        self._eval_iters: dict[str, Iterator[dict[str, Tensor]]] = {}
        self.metrics_logger: MetricsLogger | None = None

    @property
    def param_shapes(self) -> ParameterShapeTree:
        """Returns a `ShapeTuple` for each parameter."""
        return self._after_init("_param_shapes")

    @property
    def model_params_types(self) -> ParameterTypeTree:
        """Returns a `ParameterType` for each parameter, under lower-cased keys."""
        return self._after_init("_param_types")

    def _after_init(self, name: str) -> object:
        if getattr(self, name, None) is None:
            raise ValueError(
                f"{type(self).__name__}.{name} is not set. Call init_model_fn first; it must set "
                "it, for instance with algoperf_shim.param_utils."
            )
        return getattr(self, name)

    def attach_metrics_logger(self, metrics_logger: MetricsLogger | None) -> None:
        """Sets the logger to which a submission may write."""
        self.metrics_logger = metrics_logger

    @abc.abstractmethod
    def has_reached_validation_target(self, eval_result: dict[str, float]) -> bool:
        """Returns whether a result of `eval_model` meets the validation target."""

    @abc.abstractmethod
    def has_reached_test_target(self, eval_result: dict[str, float]) -> bool:
        """Returns whether a result of `eval_model` meets the test target."""

    @abc.abstractmethod
    def is_output_params(self, param_key: ParameterKey) -> bool:
        """Returns whether a top-level key of the parameters names the output layer."""

    @abc.abstractmethod
    def init_model_fn(self, rng: RandomState) -> ModelInitState:
        """Returns new parameters and model state, and sets `_param_shapes` and `_param_types`."""

    @abc.abstractmethod
    def model_fn(
        self,
        params: ParameterContainer,
        augmented_and_preprocessed_input_batch: dict[str, Tensor],
        model_state: ModelAuxiliaryState,
        mode: ForwardPassMode,
        rng: RandomState,
        update_batch_norm: bool,
        dropout_rate: float,
    ) -> tuple[Tensor, ModelAuxiliaryState]:
        """Returns the logits and the new model state. Give `dropout_rate` a default."""

    @abc.abstractmethod
    def loss_fn(
        self,
        label_batch: Tensor,
        logits_batch: Tensor,
        mask_batch: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Tensor]:
        """Returns `summed`, `n_valid_examples` and `per_example`, without regularisation."""

    @abc.abstractmethod
    def _build_input_queue(
        self,
        data_rng: RandomState,
        split: str,
        data_dir: str,
        global_batch_size: int,
        cache: bool | None = None,
        repeat_final_dataset: bool | None = None,
        num_batches: int | None = None,
    ) -> Iterator[dict[str, Tensor]]:
        """Yields dicts of `inputs`, `targets` and, optionally, `weights`. For the runner only."""

    @abc.abstractmethod
    def _eval_model_on_split(
        self,
        split: str,
        num_examples: int,
        global_batch_size: int,
        params: ParameterContainer,
        model_state: ModelAuxiliaryState,
        rng: RandomState,
        data_dir: str,
        global_step: int = 0,
    ) -> dict[str, float]:
        """Returns the metrics on `eval_train`, `validation` or `test`."""

    def output_activation_fn(self, logits_batch: Tensor, framework: str) -> Tensor:
        """Turns logits into what the loss type predicts."""
        if framework != "jax":
            raise ValueError(f"The shim runs JAX only; framework is {framework!r}.")
        if self.loss_type is LossType.SIGMOID_CROSS_ENTROPY:
            return jax.nn.sigmoid(logits_batch)
        if self.loss_type in (LossType.SOFTMAX_CROSS_ENTROPY, LossType.CTC_LOSS):
            return jax.nn.softmax(logits_batch)
        return logits_batch

    def eval_model(
        self,
        global_batch_size: int,
        params: ParameterContainer,
        model_state: ModelAuxiliaryState,
        rng: RandomState,
        data_dir: str,
        imagenet_v2_data_dir: str | None,
        global_step: int,
    ) -> dict[str, float]:
        """Returns the metrics on every split, under keys such as `validation/loss`."""
        results: dict[str, float] = {}

        def add(prefix: str, split: str, size: int, folder: str) -> None:
            metrics = self._eval_model_on_split(
                split, size, global_batch_size, params, model_state, rng, folder, global_step
            )
            results.update({f"{prefix}/{name}": value for name, value in metrics.items()})
            if prefix != "train":
                results[f"{prefix}/num_examples"] = size

        add("train", "eval_train", self.num_eval_train_examples, data_dir)
        add("validation", "validation", self.num_validation_examples, data_dir)
        try:
            if self.num_test_examples is not None:
                add("test", "test", self.num_test_examples, imagenet_v2_data_dir or data_dir)
        except NotImplementedError:
            pass  # The official way to say that there is no test split.
        return results
