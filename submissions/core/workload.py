"""What the plugin needs of a workload, and how it calls the workload's model and loss."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import optax

from ..optim.trees import PyTree, as_float

if TYPE_CHECKING:
    from .settings import Settings

Params: TypeAlias = optax.Params
Updates: TypeAlias = optax.Updates  # Gradients and steps, shaped like the parameters.
ModelState: TypeAlias = PyTree  # Such as batch-norm statistics. It may be `None`.
Batch: TypeAlias = Mapping[str, PyTree]  # It has "inputs", "targets" and perhaps "weights".
Logits: TypeAlias = PyTree
Hyperparameters: TypeAlias = object  # A namedtuple, a mapping, a ConfigDict or `None`.
Forward: TypeAlias = Callable[[Params, Batch, ModelState, jax.Array], tuple[Logits, ModelState]]


class Workload(Protocol):
    """The part of `spec.Workload` that the plugin uses, from the official runner or the shim."""

    @property
    def step_hint(self) -> int: ...

    @property
    def max_allowed_runtime_sec(self) -> float: ...

    @property
    def eval_period_time_sec(self) -> float: ...

    @property
    def model_fn(self) -> Callable[..., tuple[Logits, ModelState]]: ...

    @property
    def loss_fn(self) -> Callable[..., Mapping[str, Any]]: ...


class Objective(NamedTuple):
    """A workload's model and loss, as a trial's settings call them.

    Attributes:
        forward: Takes the weights, a batch, the model's state and a random key, and runs the model
            in training mode. It returns the logits and the new state.
        loss: Takes the logits and the batch. It returns the mean loss of the valid examples, or
            zero if there are none, and their number.
    """

    forward: Forward
    loss: Callable[[Logits, Batch], tuple[jax.Array, jax.Array]]


def objective_of(workload: Workload, settings: Settings) -> Objective:
    """Returns the workload's model and loss, with the settings' dropout and label smoothing."""
    mode = spec_of(workload).ForwardPassMode.TRAIN
    dropout = {} if settings.dropout_rate is None else {"dropout_rate": settings.dropout_rate}

    def forward(
        params: Params, batch: Batch, model_state: ModelState, rng: jax.Array
    ) -> tuple[Logits, ModelState]:
        return workload.model_fn(
            params, batch, model_state, mode, rng, update_batch_norm=True, **dropout
        )

    def mean_loss(logits: Logits, batch: Batch) -> tuple[jax.Array, jax.Array]:
        loss = workload.loss_fn(
            label_batch=batch["targets"],
            logits_batch=logits,
            mask_batch=batch.get("weights"),
            label_smoothing=settings.label_smoothing,
        )
        n_valid = as_float(loss["n_valid_examples"])
        # Dividing here, and not each gradient afterwards, saves a pass over the parameters.
        return as_float(loss["summed"]) / jnp.where(n_valid > 0, n_valid, 1), n_valid

    if not settings.norm_batch_size:
        return Objective(forward, mean_loss)
    from .features.ghost_batch_norm import with_ghost_batch_norm

    return Objective(with_ghost_batch_norm(forward, settings.norm_batch_size), mean_loss)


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


def leaves_by_path(tree: PyTree) -> dict[tuple[str, ...], Any]:
    """Returns the leaves under paths that are the same whichever containers hold them."""
    leaves = jax.tree.leaves_with_path(tree)
    return {tuple(jax.tree_util.keystr((k,), simple=True) for k in path): x for path, x in leaves}


def align_model_states(old: ModelState, new: ModelState) -> tuple[ModelState, ModelState]:
    """Gives two model states one structure, so that a step can choose between them.

    On their first call some models turn `{}` into `None`, a FrozenDict into a dict, or statistics
    of shape (n,) into (1, 1, n). Keeping the old form spares a second compile. If the leaves
    themselves changed, the new structure wins, and a leaf without an old value counts as zero.
    """
    before, after = leaves_by_path(old), leaves_by_path(new)
    form, paths = (old, before) if before.keys() == after.keys() else (new, after)
    kept, updated = [], []
    for path in paths:
        fits = path in before and jnp.size(before[path]) == jnp.size(after[path])
        kept.append(before[path] if fits else jnp.zeros_like(after[path]))
        updated.append(jnp.reshape(after[path], jnp.shape(kept[-1])))
    structure = jax.tree.structure(form)
    return jax.tree.unflatten(structure, kept), jax.tree.unflatten(structure, updated)
