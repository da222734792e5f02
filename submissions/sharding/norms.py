"""The global norm of a tree whose leaves may be split over different axes of a mesh, or none."""

import collections

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from .._jax_versions import varying_axes
from .operators import is_checked, sum_shards


def global_norm(tree: optax.Updates, specs: object = None) -> jax.Array:
    """Returns the norm of the whole tree in float32, counting each shard or replica once.

    Under `shard_map`, a leaf counts as split over the axes along which its type says that it
    varies. `specs`, a `PartitionSpec` for each leaf or subtree, says so instead; it is needed if
    `check_vma` is off. Outside `shard_map` this is the plain norm.
    """
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if specs is None and not all(map(is_checked, manual)):
        raise ValueError(
            "With check_vma=False, a shard can't be told from a whole copy. Pass `specs`, the "
            "tree of PartitionSpecs that the leaves were split by."
        )
    leaves = jax.tree.leaves(tree)
    split_over = map(varying_axes, leaves) if specs is None else _axes_of_leaves(specs, tree)
    squares: dict[tuple[str, ...], jax.Array | float] = collections.defaultdict(float)
    for leaf, axes in zip(leaves, split_over, strict=True):  # One sum for each set of axes.
        key = tuple(axis for axis in manual if axis in axes)
        squares[key] += jnp.sum(jnp.square(jnp.abs(leaf).astype(jnp.float32)))
    for key in squares:
        for axis in key:
            squares[key] = sum_shards(squares[key], axis)
    return jnp.sqrt(sum(squares.values()))


def _axes_of_leaves(specs: object, tree: optax.Updates) -> list[frozenset[str]]:
    def for_subtree(spec: PartitionSpec, subtree: object) -> object:
        return jax.tree.map(lambda _: frozenset(jax.tree.leaves(tuple(spec))), subtree)

    return jax.tree.leaves(jax.tree.map(for_subtree, specs, tree))


def clip_by_global_norm(
    max_norm: float | jax.Array, specs: object = None
) -> optax.GradientTransformation:
    """Clips as optax's does, but by `global_norm`, so that every shard is scaled alike."""

    def clip(updates: optax.Updates, params: optax.Params | None) -> optax.Updates:
        norm = global_norm(updates, specs)
        factor = jnp.where(norm > max_norm, max_norm / norm, 1)
        return jax.tree.map(lambda u: (u * factor).astype(u.dtype), updates)

    return optax.stateless(clip)
