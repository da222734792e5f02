"""The five functions of the AlgoPerf submission API, written once."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from .batch_sizes import batch_size
from .fields import fields_of
from .harness import Tree, Workload
from .program import Algorithm, S
from .settings import Settings
from .step import State
from .trial import Trial

OptimizerState = tuple[State, Trial]


@dataclasses.dataclass(frozen=True)
class Submission(Algorithm[S]):
    """An algorithm on the shared step. It holds no run state, since trials share a process.

    Attributes:
        settings: A frozen dataclass that extends `Settings`.
        build: Returns the optax transformation for one step. It is called inside a trace, where
            the float fields of its settings are traced scalars.
        gradient: `gradient(settings, gradient_at, params)` replaces the plain gradient. Each call
            of `gradient_at(weights)` is one more pass over the step's batch.
        eval_params: `eval_params(settings, optimizer_state, params)` gives the weights to
            evaluate. They get batch-norm statistics of their own.
        batch_sizes: By workload, where they differ from the baseline's.
    """

    batch_sizes: Mapping[str, int] = dataclasses.field(
        default_factory=dict, kw_only=True, compare=False
    )

    def __post_init__(self) -> None:
        cls: Any = self.settings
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
        if not callable(self.build):
            raise TypeError(
                "Submission takes a function second: `build(settings, context)`, which returns "
                "the optax transformation."
            )

    def get_batch_size(self, workload_name: str) -> int:
        """Returns the global batch size, or raises `ValueError` for an unknown workload."""
        return batch_size(workload_name, self.batch_sizes)

    def init_optimizer_state(
        self,
        workload: Workload,
        model_params: Tree,
        model_state: Tree,
        hyperparameters: Any,
        rng: Any,
    ) -> OptimizerState:
        """Checks the hyperparameters. The runner saves the first item of the result."""
        trial = Trial(self, workload, hyperparameters)
        return trial.init(model_params, model_state), trial

    def data_selection(
        self,
        workload: Workload,
        input_queue: Iterator[Tree],
        optimizer_state: OptimizerState,
        current_param_container: Tree,
        model_state: Tree,
        hyperparameters: Any,
        global_step: int,
        rng: Any,
    ) -> Tree:
        """Returns the next batch."""
        return next(input_queue)

    def update_params(
        self,
        workload: Workload,
        current_param_container: Tree,
        current_params_types: Tree,
        model_state: Tree,
        hyperparameters: Any,
        batch: Tree,
        loss_type: Any,
        optimizer_state: OptimizerState,
        eval_results: Any,
        global_step: int,
        rng: Any,
        train_state: Mapping[str, Any] | None = None,
    ) -> tuple[OptimizerState, Tree, Tree]:
        """Takes one step. The parameters and both states are donated: use the returned ones."""
        state, trial = optimizer_state
        carry = (state, current_param_container, model_state)
        seconds = float((train_state or {}).get("accumulated_submission_time", 0))
        state, params, model_state = trial.step(carry, batch, rng, int(global_step), seconds)
        return (state, trial), params, model_state

    def prepare_for_eval(
        self,
        workload: Workload,
        current_param_container: Tree,
        current_params_types: Tree,
        model_state: Tree,
        hyperparameters: Any,
        loss_type: Any,
        optimizer_state: OptimizerState,
        eval_results: Any,
        global_step: int,
        rng: Any,
    ) -> tuple[OptimizerState, Tree, Tree]:
        """Returns what to evaluate, save and pass to the next `update_params`."""
        state, trial = optimizer_state
        state, params, model_state = trial.for_evaluation(
            (state, current_param_container, model_state)
        )
        return (state, trial), params, model_state
