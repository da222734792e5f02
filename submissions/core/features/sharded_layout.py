"""Shards the optimizer's state, and perhaps the weights, over the devices, as ZeRO does."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TypeVar

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from ...optim.role import Role
from ...optim.trees import PyTree
from ...sharding.layouts import BATCH_AXIS, shard_one_axis, shard_stack
from ..layout import Layout, Shardings

T = TypeVar("T")

# A leaf with less than this fraction of the weights is not worth the kernels that sharding adds.
_SMALLEST_SHARDED = 1e-4


@dataclasses.dataclass(frozen=True)
class ShardedLayout(Layout):
    """The shardings that follow from the hyperparameter `sharding` and from the workload's own.

    A weight that the workload sharded itself stays so in every mode, and its state follows it.
    """

    mode: str
    by_workload: tuple[NamedSharding | None, ...]  # For each parameter.

    @property
    def shards_state(self) -> bool:
        return self.mode != "replicated"

    def for_state(self, state: PyTree) -> Shardings:
        """A leaf whose path and shape end as a weight's do is sharded as that weight would be."""
        leaves = jax.tree.leaves_with_path(self.abstract_params)
        indices = {path: index for index, (path, _) in enumerate(leaves)}

        def sharding_of(path: jax.tree_util.KeyPath, leaf: jax.Array) -> NamedSharding:
            index = next((indices[path[i:]] for i in range(len(path)) if path[i:] in indices), None)
            if index is not None:
                extra_axes = leaf.ndim - self.shapes[index].ndim  # As in a window average.
                if leaf.shape[extra_axes:] == self.shapes[index].shape:
                    spec = self._of_weight(index, is_sharded=self.shards_state).spec
                    return NamedSharding(self.mesh, PartitionSpec(*[None] * extra_axes, *spec))
            if self.shards_state and leaf.ndim == 3:
                return shard_stack(leaf.shape, self.mesh)
            if self.shards_state:
                return self._of_shape(leaf.shape)
            weights = zip(self.by_workload, self.shapes, strict=True)
            return next((s for s, x in weights if s and x.shape == leaf.shape), self.replicated)

        return jax.tree.map_with_path(sharding_of, state)

    def for_training(self) -> Shardings:
        return self._of_weights(is_sharded=self.mode == "full")

    def for_evaluation(self) -> Shardings:
        return self._of_weights(is_sharded=False)

    def unshard(self, params: T) -> T:
        """With sharded weights, the compiler would move the far larger activations instead.

        For a sharded gradient of a tied embedding, it would keep the logits alive for longer.
        """
        return jax.lax.with_sharding_constraint(params, self.for_evaluation())

    def shard_for_update(self, params: T, roles: Sequence[Role] | None) -> T:
        """Matrices stay as in training, because an optimizer may stack them.

        An embedding is updated entry by entry, so each device needs only the rows of its state.
        """

        def is_sharded(index: int) -> bool:
            is_embedding = bool(roles and roles[index].kind == "embedding")
            return self.mode == "full" or (self.shards_state and is_embedding)

        shardings = [self._of_weight(i, is_sharded(i)) for i in range(len(self.shapes))]
        return jax.lax.with_sharding_constraint(
            params, jax.tree.unflatten(self.structure, shardings)
        )

    def shard_for_training(self, params: T) -> T:
        return jax.lax.with_sharding_constraint(params, self.for_training())

    def shard_like_state(self, params: T) -> T:
        if not self.shards_state:
            return params
        return jax.lax.with_sharding_constraint(params, self._of_weights(is_sharded=True))

    def _of_weights(self, is_sharded: bool) -> Shardings:
        shardings = [self._of_weight(index, is_sharded) for index in range(len(self.shapes))]
        return jax.tree.unflatten(self.structure, shardings)

    def _of_weight(self, index: int, is_sharded: bool) -> NamedSharding:
        if own := self.by_workload[index]:
            return own
        return self._of_shape(self.shapes[index].shape) if is_sharded else self.replicated

    def _of_shape(self, shape: Sequence[int]) -> NamedSharding:
        is_tiny = math.prod(shape) < _SMALLEST_SHARDED * self._weight_count
        return self.replicated if is_tiny else shard_one_axis(shape, self.mesh)

    @functools.cached_property
    def _weight_count(self) -> int:
        return sum(leaf.size for leaf in self.shapes)


def sharded_layout(
    replicated: Layout, mode: str, by_workload: Sequence[NamedSharding | None], keeps_mesh: bool
) -> ShardedLayout:
    """Returns a layout on the mesh of the workload's sharded weights, unless it `keeps_mesh`."""
    meshes = (sharding.mesh for sharding in by_workload if sharding and not keeps_mesh)
    mesh = next(meshes, replicated.mesh)
    if BATCH_AXIS not in mesh.axis_names or set(mesh.axis_types) != {AxisType.Auto}:
        raise ValueError(
            f"The workload shards its weights over {mesh}, but the step needs automatic axes, one "
            f"of them named {BATCH_AXIS!r}. Make the mesh with `sharding.make_mesh`."
        )
    return ShardedLayout(
        mesh=mesh,
        is_on_cpu=replicated.is_on_cpu,
        structure=replicated.structure,
        shapes=replicated.shapes,
        mode=mode,
        by_workload=tuple(by_workload),
    )
