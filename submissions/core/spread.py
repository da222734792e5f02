"""Shares the work on stacks of matrices between the devices of a mesh."""

import collections
import dataclasses
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from ..optim.spread import Spread
from ..sharding.mesh import split_stack
from .harness import Tree


@dataclasses.dataclass(frozen=True)
class MeshSpread(Spread):
    mesh: Mesh

    def __call__(self, matrices: jax.Array) -> jax.Array:
        return jax.lax.with_sharding_constraint(matrices, split_stack(matrices.shape, self.mesh))

    def map(self, decompose: Callable[[jax.Array], Tree], stacks: Tree) -> Tree:
        """A decomposition can't be split, so devices that share a matrix would each repeat it.

        Stacks that don't divide among the devices are therefore joined by their matrices' size,
        and filled up with identities until they do.
        """
        leaves, structure = jax.tree.flatten(stacks)
        pools = collections.defaultdict(list)
        for index, stack in enumerate(leaves):
            pools[stack.shape[1:] if len(stack) % self.mesh.size else index].append(index)

        results = {}
        for members in pools.values():
            parts = [leaves[index] for index in members]
            missing, size = -sum(map(len, parts)) % self.mesh.size, parts[0].shape[-1]
            filler = jnp.broadcast_to(jnp.eye(size, dtype=parts[0].dtype), (missing, size, size))
            pooled, start = decompose(self(jnp.concatenate([*parts, filler]))), 0
            for index, part in zip(members, parts, strict=True):
                own = operator.itemgetter(slice(start, start + len(part)))
                results[index], start = jax.tree.map(own, pooled), start + len(part)
        return jax.tree.unflatten(structure, [results[index] for index in range(len(leaves))])
