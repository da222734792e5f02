"""Authoring: what the plugin needs of a workload, and names for the values that it passes."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np
import optax

from ..optim.trees import PyTree

Params: TypeAlias = optax.Params
Updates: TypeAlias = optax.Updates  # Gradients and steps, shaped like the parameters.
ModelState: TypeAlias = PyTree  # Such as batch-norm statistics. It may be `None`.
Batch: TypeAlias = Mapping[str, PyTree]  # It has "inputs", "targets" and perhaps "weights".
Logits: TypeAlias = PyTree
Hyperparameters: TypeAlias = object  # A namedtuple, a mapping, a ConfigDict or `None`.


class MetricsLogger(Protocol):
    def append_scalar_metrics(self, metrics: dict[str, float], global_step: int, /) -> None: ...


class Workload(Protocol):
    """The part of `spec.Workload` that the plugin uses, from the official runner or the shim."""

    @property
    def step_hint(self) -> int: ...

    @property
    def max_allowed_runtime_sec(self) -> float: ...

    @property
    def eval_period_time_sec(self) -> float: ...

    @property
    def model_params_types(self) -> PyTree: ...

    @property
    def metrics_logger(self) -> MetricsLogger | None: ...

    def is_output_params(self, param_key: str, /) -> bool: ...

    def model_fn(
        self,
        params: Params,
        batch: PyTree,
        model_state: ModelState,
        mode: Any,  # A member of the workload's own `ForwardPassMode`; see `spec_of`.
        rng: jax.Array,
        /,
        update_batch_norm: bool,
        dropout_rate: float,
    ) -> tuple[Logits, ModelState]: ...

    def loss_fn(
        self, label_batch: PyTree, logits_batch: Logits, mask_batch: PyTree, label_smoothing: float
    ) -> Mapping[str, jax.Array]: ...


def spec_of(workload: Workload) -> ModuleType:
    """Returns the module that defines the workload's base class and the enums that it compares.

    A look-alike enum would fail the workload's `mode == TRAIN` and silently turn dropout off, and
    importing the official `spec` just to look would load PyTorch.
    """
    for base in reversed(type(workload).__mro__):
        module = sys.modules.get(base.__module__)
        if module is not None and hasattr(module, "ForwardPassMode"):
            return module
    raise TypeError(
        f"{type(workload).__name__} must subclass `Workload` from `algoperf.spec` or from "
        "`algoperf_shim.spec`: the module of its base class has to define ForwardPassMode."
    )


def example_count(batch: Batch) -> int | None:
    """The length of the first axis that all leaves share. Packed graphs, for one, have none."""
    sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
    return sizes.pop()[0] if len(sizes) == 1 and () not in sizes else None
