"""Shards a matrix optimizer's work over the devices, and schedules its periodic work."""

import collections
import functools
import operator
from collections.abc import Callable
from typing import Literal, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ..._jax_versions import trace_state
from ...optim.matrix_sharding import MatrixSharding
from ...optim.trees import PyTree, Scalar
from ...sharding.layouts import shard_stack
from ..layout import Layout

T = TypeVar("T")

# What a step does with periodic work, such as updating an eigenbasis. An accelerator sends a
# branch's condition to the host, which has to wait for it. So there the step with the branch also
# announces how many of the next steps have nothing due, and those omit the branch. Skipped steps
# only delay the work, so the result is always that of a step with the branch.
PeriodicWork: TypeAlias = Literal["branch", "announce", "omit"]


class MatrixWork(MatrixSharding):
    """`Context.spread` for one trace of the step. It shards work only if the state is sharded."""

    def __init__(self, layout: Layout, periodic_work: PeriodicWork) -> None:
        self._layout, self._periodic_work = layout, periodic_work
        self._announced: list[jax.Array] = []
        self._trace = trace_state()

    def padded_count(self, count: int) -> int:
        """Rounds `count` up to a multiple of the number of devices."""
        return count + -count % self._layout.mesh.size if self._layout.shards_state else count

    def shard(self, matrices: jax.Array) -> jax.Array:
        """Constrains a stack of matrices to be sharded over the devices."""
        if not self._layout.shards_state:
            return matrices
        sharding = shard_stack(matrices.shape, self._layout.mesh)
        return jax.lax.with_sharding_constraint(matrices, sharding)

    def replicate(self, tree: T) -> T:
        """Constrains the arrays to be whole on every device."""
        if not self._layout.shards_state:
            return tree
        return jax.lax.with_sharding_constraint(tree, self._layout.replicated)

    def shard_like_state(self, like_params: T) -> T:
        """Constrains the arrays to be sharded as the optimizer's state is."""
        return self._layout.shard_like_state(like_params)

    def map(self, decompose: Callable[..., PyTree], stacks: PyTree, *more: PyTree) -> PyTree:
        """Maps `decompose` over the stacks, with each matrix on exactly one device.

        A decomposition can't be sharded. So stacks that don't divide among the devices are pooled
        by their matrices' size, and padded with identities until they do.
        """
        if not self._layout.shards_state:
            return super().map(decompose, stacks, *more)
        mesh = self._layout.mesh
        leaves, structure = jax.tree.flatten(stacks)
        pools = collections.defaultdict(list)
        for index, stack in enumerate(leaves):
            pools[stack.shape[1:] if len(stack) % mesh.size else index].append(index)

        results = {}
        by_matrix = PartitionSpec(mesh.axis_names)
        on_each_device = jax.shard_map(
            decompose, mesh=mesh, in_specs=by_matrix, out_specs=by_matrix, check_vma=False
        )
        for members in pools.values():
            operands = ([jax.tree.leaves(tree)[i] for i in members] for tree in (stacks, *more))
            pooled = on_each_device(*map(self._pool, operands))
            if len(leaves[members[0]]) % mesh.size:
                pooled = self.replicate(pooled)
            start = 0
            for index in members:
                end = start + len(leaves[index])
                results[index] = jax.tree.map(operator.itemgetter(slice(start, end)), pooled)
                start = end
        return jax.tree.unflatten(structure, [results[index] for index in range(len(leaves))])

    def _pool(self, stacks: list[jax.Array]) -> jax.Array:
        devices = self._layout.mesh.size
        count, size, _ = stacks[0].shape
        if count % devices == 0:
            return self.shard(stacks[0])
        missing = -sum(map(len, stacks)) % devices
        padding = jnp.broadcast_to(jnp.eye(size, dtype=stacks[0].dtype), (missing, size, size))
        return self.shard(self.replicate(jnp.concatenate([*self.replicate(stacks), padding])))

    def when(self, due: jax.Array, work: Callable[[T], T], operand: T, idle_steps: Scalar) -> T:
        """Returns `work(operand)` if it is due, unless this trace omits periodic work."""
        # Inside an optimizer's own branch or loop, the work can't be announced, so it stays.
        mode = self._periodic_work if trace_state() == self._trace else "branch"
        if mode == "omit":
            return operand
        if mode == "announce":
            # An update that was due may yet be discarded, and then the next one is due as well.
            self._announced.append(jnp.where(due, 0, jnp.asarray(idle_steps, jnp.float32)))
        return super().when(due, work, operand, idle_steps)

    def idle_steps(self) -> jax.Array | None:
        """Returns how many of the next steps may omit their periodic work, if any was announced."""
        return functools.reduce(jnp.minimum, self._announced) if self._announced else None
