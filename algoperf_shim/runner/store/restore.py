"""Restores a checkpoint's leaves into the containers of a freshly initialised trial."""

from collections.abc import Callable

import jax
import numpy as np

from submissions import sharding
from submissions.core.workload import leaves_by_path

from ...errors import ShimError
from .checkpoint import Checkpoint, LeafPath, Leaves, Trees, loading


def restore(checkpoint: Checkpoint, fresh: Trees) -> Trees:
    """Returns `fresh`, a dict of named trees, with the saved values in it."""
    with loading(checkpoint.path):
        return _restored(checkpoint, fresh)


def _restored(checkpoint: Checkpoint, fresh: Trees) -> Trees:
    restored = {}
    for name, tree in fresh.items():
        saved = {path[1:]: leaf for path, leaf in checkpoint.leaves.items() if path[0] == name}
        wanted = leaves_by_path(tree)
        if name == "model_state" and saved.keys() != wanted.keys():
            # A model may create its state on its first call.
            restored[name] = _nested(saved, lambda leaf: _like(leaf, None))
            continue
        saved = _with_subtrees(saved, wanted)
        if odd := sorted(saved.keys() ^ wanted.keys()) or _reshaped(saved, wanted):
            raise ShimError(
                f"{checkpoint.path} does not fit this run: they differ at "
                f"{'/'.join((name, *odd[0]))}. Resume with the submission and workload that "
                "wrote it, or choose another --experiment_name."
            )
        leaves = [_like(saved[path], leaf) for path, leaf in wanted.items()]
        restored[name] = jax.tree.unflatten(jax.tree.structure(tree), leaves)
    return restored


def _with_subtrees(saved: Leaves, wanted: Leaves) -> Leaves:
    """Returns `saved`, with a whole subtree wherever `wanted` has one leaf, as flax does."""
    found = dict(saved)
    for at in wanted.keys() - saved.keys():
        if under := [path for path in saved if path[: len(at)] == at]:
            found[at] = _nested({path[len(at) :]: found.pop(path) for path in under}, _on_host)
    return found


def _reshaped(saved: Leaves, wanted: Leaves) -> list[LeafPath]:
    arrays = (path for path in wanted if not isinstance(saved[path], dict))
    return [path for path in arrays if np.shape(wanted[path]) != np.shape(saved[path])]


def _like(saved: object, fresh: object) -> object:
    if saved is None:
        return fresh
    if not isinstance(saved, jax.Array):
        return saved
    place: jax.sharding.Sharding = sharding.replicated()
    if isinstance(fresh, jax.Array) and len(fresh.sharding.device_set) > 1:
        place = fresh.sharding
    return jax.device_put(_on_host(saved), place)


def _on_host(leaf: object) -> object:
    """Returns a leaf as a NumPy array, which any process can place. Typed keys stay as they are."""
    is_array = isinstance(leaf, jax.Array)
    return np.asarray(leaf) if is_array and isinstance(leaf.dtype, np.dtype) else leaf  # type: ignore[attr-defined]


def _nested(leaves: Leaves, convert: Callable[[object], object]) -> object:
    if not leaves or () in leaves:
        return convert(leaves.get(()))
    heads = dict.fromkeys(path[0] for path in leaves)
    return {h: _nested({p[1:]: x for p, x in leaves.items() if p[0] == h}, convert) for h in heads}
