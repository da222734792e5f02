"""Pours a checkpoint's leaves into the containers of a freshly initialised trial."""

import dataclasses

import jax
import numpy as np

from submissions import sharding
from submissions.core.scalers import PRECISION_KEYS, SCALER_STATE
from submissions.core.state import TrainState

from ..errors import ShimError
from .checkpoint import Checkpoint, LeafPath, Leaves, Trees, leaves_by_path
from .search_space import Point


def restore(checkpoint: Checkpoint, fresh: Trees) -> Trees:
    """Returns `fresh`, a dict of named trees, with the saved values in it."""
    restored = {}
    for name, tree in fresh.items():
        saved = {path[1:]: leaf for path, leaf in checkpoint.leaves.items() if path[0] == name}
        wanted = leaves_by_path(tree)
        if name == "model_state" and saved.keys() != wanted.keys():
            restored[name] = _nested(saved)  # A model may create its state on its first call.
            continue
        if odd := sorted(saved.keys() ^ wanted.keys()) or _reshaped(saved, wanted):
            raise ShimError(
                f"{checkpoint.path} does not fit this run: they differ at "
                f"{'/'.join((name, *odd[0]))}. Resume with the submission and workload that "
                "wrote it, or choose another --experiment_name."
            )
        leaves = [_like(saved[path], leaf) for path, leaf in wanted.items()]
        restored[name] = jax.tree.unflatten(jax.tree.structure(tree), leaves)
    return restored


def with_scalers_for(
    point: Point | None, self_tuned: Point, saved: Checkpoint, fresh: TrainState
) -> Checkpoint:
    """If the precision has changed since the checkpoint, its scalers start afresh."""
    before, now = (self_tuned if p is None else p for p in (saved.progress["hparams"], point))
    if all(before.get(key) == now.get(key) for key in PRECISION_KEYS):
        return saved
    scalers = [("optimizer_state", name) for name in SCALER_STATE]
    new = leaves_by_path({"optimizer_state": fresh})
    leaves = {path: leaf for path, leaf in saved.leaves.items() if path[:2] not in scalers}
    leaves.update({path: leaf for path, leaf in new.items() if path[:2] in scalers})
    return dataclasses.replace(saved, leaves=leaves)


def _reshaped(saved: Leaves, wanted: Leaves) -> list[LeafPath]:
    return [path for path, leaf in wanted.items() if np.shape(leaf) != np.shape(saved[path])]


def _like(saved: object, fresh: object) -> object:
    if saved is None:
        return fresh
    if not isinstance(saved, jax.Array):
        return saved
    place: jax.sharding.Sharding = sharding.replicated()
    if isinstance(fresh, jax.Array) and len(fresh.sharding.device_set) > 1:
        place = fresh.sharding
    is_key = jax.dtypes.issubdtype(saved.dtype, jax.dtypes.prng_key)
    values = saved if is_key else np.asarray(saved)  # From the host, they can go to any process.
    return jax.device_put(values, place)


def _nested(leaves: Leaves) -> object:
    if not leaves or () in leaves:
        return _like(leaves.get(()), None)
    heads = dict.fromkeys(path[0] for path in leaves)
    return {h: _nested({p[1:]: x for p, x in leaves.items() if p[0] == h}) for h in heads}
