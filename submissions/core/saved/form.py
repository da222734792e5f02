"""Today's form of the state that the runner holds and saves. docs/reference.md has it."""

import json
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from ...optim.trees import PyTree
from ..evaluation import evaluates_other_weights
from ..fields import HyperparameterError
from ..programs import jitted
from ..scalers import PRECISION_KEYS, scalers_of
from ..settings import Settings
from ..state import Carry, Weights
from ..step_config import StepConfig
from .record import Record, record_of

VERSION = 4  # Raise it when the layout changes, and add a migration to `reading`.

State: TypeAlias = PyTree
Path: TypeAlias = tuple[str, ...]
Leaves: TypeAlias = dict[Path, Any]

_TILE_STACKS = {"moments", "factors", "bases"}  # Their length depends on the number of devices.


def unstarted() -> State:
    """Flax restores by the keys of a fresh state, but into a single leaf it restores anything."""
    return np.array(VERSION, np.int32)


def is_unstarted(state: State) -> bool:
    return hasattr(state, "shape")


def leaves_by_path(tree: PyTree) -> Leaves:
    """A tree has the same paths whether it has its own classes or has come back as dicts."""
    leaves = jax.tree.leaves_with_path(tree)
    return {tuple(jax.tree_util.keystr((k,), simple=True) for k in path): x for path, x in leaves}


class Stored(NamedTuple):
    """A state that was read, in today's form, and the weights that came with it."""

    settings: Settings  # To go on with.
    record: Record
    leaves: Leaves
    weights: Weights


class Form:
    """Turns one trial's state into the stored form, and back."""

    def __init__(self, settings: Settings, config: StepConfig) -> None:
        params = config.layout.abstract_params
        self.settings, self.config = settings, config
        self.record = record_of(settings, config.workload, params)
        self.shapes = jax.eval_shape(jitted(config).init_state, config, params)
        text = np.frombuffer(json.dumps(self.record._asdict()).encode(), np.uint8)
        self._header = {"version": unstarted(), "record": text}
        self._has_keys = any(map(_is_key, jax.tree.leaves(self.shapes)))

    def for_runner(self, training: Carry, evaluated: Weights | None = None) -> Carry:
        """The runner saves the weights that it evaluates, so the training ones wait in the state.

        Between evaluations they are there too, as the same buffers.
        """
        state, weights = {**training.state, **self._header}, Weights(*training[1:])
        if self._has_keys:  # The official checkpoints can't hold typed random keys.
            state = jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, state)
        if evaluates_other_weights(self.config):
            state["swap"] = {"evaluating": np.array(bool(evaluated)), "held": weights._asdict()}
        return Carry(state, *(evaluated or weights))  # type: ignore[arg-type]

    def filled(self, stored: Stored) -> tuple[Carry, Weights | None]:
        """Undoes `for_runner`. Scalers start afresh if the precision has changed."""
        leaves, weights = stored.leaves, stored.weights
        if any(stored.record.settings[k] != self.record.settings[k] for k in PRECISION_KEYS):
            scales = scalers_of(self.settings).init()
            leaves = {path: x for path, x in leaves.items() if path[0] not in scales}
            leaves |= leaves_by_path(jax.device_get(scales))
        wanted = leaves_by_path(self.shapes).keys()
        if unused := [path for path in leaves.keys() - wanted if path[0] in self.shapes]:
            raise _misfit(min(unused))
        state = _poured(leaves, (), self.shapes)
        if not leaves.get(("swap", "evaluating"), False):
            return Carry(state, *weights), None
        return Carry(state, *_poured(leaves, ("swap", "held"), weights)), weights


def _is_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _poured(leaves: Leaves, prefix: Path, like: PyTree) -> PyTree:
    found = [_fitted(leaves, prefix + path, x) for path, x in leaves_by_path(like).items()]
    return jax.tree.unflatten(jax.tree.structure(like), found)


def _fitted(leaves: Leaves, path: Path, like: jax.Array) -> jax.Array | np.ndarray:
    if path not in leaves:
        raise _misfit(path)
    leaf = leaves[path]
    if _is_key(like) and not _is_key(leaf):
        kinds = []
        jax.eval_shape(lambda key: kinds.append(jax.random.key_impl(key)), like)
        leaf = jax.random.wrap_key_data(leaf, impl=kinds[0])
    if leaf.ndim == like.ndim == 3 and len(leaf) != like.shape[0] and _TILE_STACKS & set(path):
        filler = [(0, max(like.shape[0] - len(leaf), 0)), (0, 0), (0, 0)]
        leaf = np.pad(np.asarray(leaf)[: like.shape[0]], filler)
    if leaf.shape != like.shape:
        raise _misfit(path)
    return leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype)


def _misfit(path: Path) -> HyperparameterError:
    return HyperparameterError(
        f"The checkpoint does not fit this run: they differ at optimizer_state/{'/'.join(path)}. "
        "Resume with the submission and the workload that wrote it, or start a new trial."
    )
