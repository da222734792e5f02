"""Calls a submission's functions as the official runner does, and keeps what they return."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType, ModuleType
from typing import Any

from submissions.core.step import Carry
from submissions.core.trial import Trial

from ... import spec
from ...errors import ShimError
from ...workloads.batches import Batch
from ..plan.search_space import Configuration, as_namedtuple
from ..store.checkpoint import Trees


class Calls:
    """Holds one trial's weights and states, and calls the submission's functions on them.

    The constructor initialises them, which the official runner does not time.
    """

    def __init__(
        self,
        module: ModuleType,
        workload: spec.Workload,
        configuration: Configuration | None,
        model_rng: spec.RandomState,
        optimizer_rng: spec.RandomState,
        self_tuning: bool = False,
    ) -> None:
        self.module, self.workload = module, workload
        self.hyperparameters = as_namedtuple(configuration, self_tuning)
        self.eval_results: list[tuple[int, dict[str, float]]] = []
        self._wants_state = "train_state" in inspect.signature(module.update_params).parameters
        self.params, self.model_state = workload.init_model_fn(model_rng)
        self.optimizer_state = module.init_optimizer_state(
            workload, self.params, self.model_state, self.hyperparameters, optimizer_rng
        )
        if not isinstance(self.optimizer_state, (tuple, list)) or len(self.optimizer_state) != 2:
            raise ShimError(
                "init_optimizer_state must return a pair, as the official runner requires: the "
                "state to save, then anything that a fresh call can rebuild."
            )

    @property
    def trees(self) -> Trees:
        """Returns the trees that a checkpoint holds."""
        return {
            "params": self.params,
            "model_state": self.model_state,
            "optimizer_state": self.optimizer_state[0],
        }

    @trees.setter
    def trees(self, trees: Trees) -> None:
        self.params, self.model_state = trees["params"], trees["model_state"]
        self.optimizer_state = (trees["optimizer_state"], self.optimizer_state[1])

    @property
    def trial(self) -> Trial | None:
        """Returns the plugin's `Trial`, or `None` if the submission has a step of its own."""
        return rest if isinstance(rest := self.optimizer_state[1], Trial) else None

    @property
    def is_echo_due(self) -> bool:
        """Returns whether `data_selection` will next return an echoed batch."""
        return bool(self.trial and self.trial.echo and self.trial.echo.is_due)

    def resume(self, notes: Mapping[str, Any]) -> None:
        """Lets the shared step take in restored trees before the clock starts."""
        if trial := self.trial:
            carry = Carry(self.optimizer_state[0], self.params, self.model_state)
            state, self.params, self.model_state = trial.resume(carry, notes)
            self.optimizer_state = state, trial

    def data_selection(self, queue: Iterator[Batch], step: int, rng: spec.RandomState) -> Batch:
        """Returns the batch that the submission selects for a step."""
        # The official runner passes these by position.
        return self.module.data_selection(
            self.workload,
            queue,
            self.optimizer_state,
            self.params,
            self.model_state,
            self.hyperparameters,
            step,
            rng,
        )

    def update_params(
        self, batch: Batch, step: int, rng: spec.RandomState, train_state: Mapping[str, object]
    ) -> None:
        """Calls the submission's `update_params`, and keeps what it returns."""
        extra = {"train_state": MappingProxyType(train_state)} if self._wants_state else {}
        self._call(self.module.update_params, step, rng, batch=batch, **extra)

    def prepare_for_eval(self, step: int, rng: spec.RandomState) -> None:
        """Calls the submission's `prepare_for_eval`, if it has one, and keeps what it returns."""
        if hasattr(self.module, "prepare_for_eval"):
            self._call(self.module.prepare_for_eval, step, rng)

    def _call(
        self, function: Callable[..., Any], step: int, rng: spec.RandomState, **extra: object
    ) -> None:
        self.optimizer_state, self.params, self.model_state = function(
            workload=self.workload,
            current_param_container=self.params,
            current_params_types=self.workload.model_params_types,
            model_state=self.model_state,
            hyperparameters=self.hyperparameters,
            loss_type=self.workload.loss_type,
            optimizer_state=self.optimizer_state,
            eval_results=self.eval_results,
            global_step=step,
            rng=rng,
            **extra,
        )
