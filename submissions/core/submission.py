"""The five functions of the AlgoPerf submission API, written once."""

import dataclasses
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Generic

import jax
import optax

from .._version import __version__
from . import checkpoint
from .hyperparameters import fields_of
from .settings import S, Settings
from .step import Carry, Gradient
from .step_config import Context
from .trial import Trial
from .workload import Batch, Hyperparameters, ModelState, Params, Workload

OptimizerState = tuple[checkpoint.State, Trial]

_LOG = logging.getLogger(__name__)

# The global batch size for each workload, which is all that the rules allow its name to decide.
_BATCH_SIZES = {
    # The official workloads, at the sizes that their step hints assume.
    "criteo1tb": 262_144,
    "fastmri": 32,
    "finewebedu_lm": 64,
    "imagenet_resnet": 1024,
    "imagenet_vit": 1024,
    "librispeech_conformer": 256,
    "librispeech_deepspeech": 256,
    "ogbg": 512,
    "wmt": 128,
    # The official runner's development workloads.
    "cifar": 128,
    "mnist": 16,
    # The shim's.
    "adult": 64,
    "cmudict": 64,
    "digits": 64,
    "fashion": 64,
    "fsdd": 32,
    "mri": 8,
    "shakespeare": 32,
    "tox21": 64,
}
# These variants need more memory for each example than their base does.
_VARIANT_BATCH_SIZES = {"imagenet_resnet_gelu": 512, "imagenet_resnet_silu": 512}


@dataclasses.dataclass(frozen=True)
class Submission(Generic[S]):
    """An algorithm on the shared step. It holds no run state, since trials share a process.

    Attributes:
        settings: A frozen dataclass that extends `Settings`.
        build: Returns the optax transformation for one step. It is called inside a trace.
        gradient: `gradient(settings, gradient_at, params)` replaces the plain gradient. Each call
            of `gradient_at(weights)` is one more pass over the step's batch.
        eval_params: `eval_params(settings, optimizer_state, params)` gives the weights to
            evaluate. They get batch-norm statistics of their own.
        metrics: `metrics(settings, optimizer_state, params)` gives numbers by name. It runs after
            each logged step, and its results are logged as `optimizer/NAME`.
        traced: Promises that `build` can take the float settings and the total steps as tracers,
            so that trials which differ in those share a compile. Else they are Python numbers.
        clips: Says that `build` applies `grad_clip` itself, so it gets the gradient unclipped.
        finite_updates: Promises that a finite gradient gives a finite update. The step then
            does not check the update, which saves a pass over the weights and the state.
        batch_sizes: By workload, where they differ from the baseline's.
    """

    settings: type[S]
    build: Callable[[S, Context], optax.GradientTransformation]
    _: dataclasses.KW_ONLY
    gradient: Callable[[S, Callable[[Params], Gradient], Params], Gradient] | None = None
    eval_params: Callable[[S, optax.OptState, Params], Params] | None = None
    metrics: Callable[[S, optax.OptState, Params], Mapping[str, jax.Array]] | None = None
    traced: bool = False
    clips: bool = False
    finite_updates: bool = False
    batch_sizes: Mapping[str, int] = dataclasses.field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        cls = self.settings
        if not (isinstance(cls, type) and issubclass(cls, Settings)):
            raise TypeError(f"Submission takes a subclass of Settings first, not {cls!r}.")
        if "__dataclass_fields__" not in vars(cls) and inspect.get_annotations(cls):
            raise TypeError(
                f"Put @dataclass(frozen=True, kw_only=True) above {cls.__name__}. Without it, "
                "its fields and defaults have no effect."
            )
        if bare := (vars(cls).keys() & fields_of(cls).keys()) - inspect.get_annotations(cls).keys():
            raise TypeError(
                f"{cls.__name__}.{min(bare)} needs its type, as in `learning_rate: float = 0.01`. "
                "Without it, the new default has no effect."
            )
        if hooks := [x for x in ("for_horizon", "for_start", "for_data") if hasattr(cls, x)]:
            raise TypeError(
                f"Nothing calls {cls.__name__}.{hooks[0]}. Move its code into "
                "`resolve(self, run)`, where the horizon is `run.total_steps`."
            )
        if not callable(self.build):
            raise TypeError(
                "Submission takes a function second: `build(settings, context)`, which returns "
                "the optax transformation."
            )

    def get_batch_size(self, workload_name: str) -> int:
        """Returns the global batch size, or raises `ValueError` for an unknown workload.

        A variant, named `BASE_something`, gets its base's size unless it has its own.
        """
        sizes = {**_BATCH_SIZES, **_VARIANT_BATCH_SIZES, **self.batch_sizes}
        if matches := [name for name in sizes if f"{workload_name}_".startswith(f"{name}_")]:
            return sizes[max(matches, key=len)]
        raise ValueError(
            f"No batch size for workload {workload_name!r}. "
            f"Known workloads: {', '.join(_BATCH_SIZES)}."
        )

    def init_optimizer_state(
        self,
        workload: Workload,
        model_params: Params,
        model_state: ModelState,
        hyperparameters: Hyperparameters,
        rng: jax.Array,
    ) -> OptimizerState:
        """Checks the hyperparameters. The runner saves the first item of the result."""
        _LOG.info("This trial runs on algoperf-submissions %s.", __version__)
        trial = Trial(self, workload, hyperparameters, model_params)
        return trial.init(model_params, rng), trial

    def data_selection(
        self,
        workload: Workload,
        input_queue: Iterator[Batch],
        optimizer_state: OptimizerState,
        current_param_container: Params,
        model_state: ModelState,
        hyperparameters: Hyperparameters,
        global_step: int,
        rng: jax.Array,
    ) -> Batch:
        """Returns the next batch, or with `echo_limit` perhaps an earlier one."""
        trial = optimizer_state[1] if isinstance(optimizer_state, (tuple, list)) else None
        if not isinstance(trial, Trial):  # Another submission may borrow this function.
            return next(input_queue)
        return trial.next_batch(input_queue, global_step)

    def update_params(
        self,
        workload: Workload,
        current_param_container: Params,
        current_params_types: object,
        model_state: ModelState,
        hyperparameters: Hyperparameters,
        batch: Batch,
        loss_type: object,
        optimizer_state: OptimizerState,
        eval_results: object,
        global_step: int,
        rng: jax.Array,
        train_state: Mapping[str, float] | None = None,
    ) -> tuple[OptimizerState, Params, ModelState]:
        """Takes one step. The parameters and both states are donated: use the returned ones."""
        state, trial = optimizer_state
        carry = Carry(state, current_param_container, model_state)
        seconds = float((train_state or {}).get("accumulated_submission_time", 0))
        state, params, model_state = trial.step(carry, batch, rng, int(global_step), seconds)
        return (state, trial), params, model_state

    def prepare_for_eval(
        self,
        workload: Workload,
        current_param_container: Params,
        current_params_types: object,
        model_state: ModelState,
        hyperparameters: Hyperparameters,
        loss_type: object,
        optimizer_state: OptimizerState,
        eval_results: object,
        global_step: int,
        rng: jax.Array,
    ) -> tuple[OptimizerState, Params, ModelState]:
        """Returns what to evaluate, save and pass to the next `update_params`.

        It waits for the device, since the rules ban work that runs on into the untimed evaluation.
        """
        state, trial = optimizer_state
        state, params, model_state = trial.for_evaluation(
            Carry(state, current_param_container, model_state)
        )
        return (state, trial), params, model_state
