"""Meshes, and the ways in which an array is laid out on one."""

import math
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._jax_versions import reshard
from .layouts import BATCH_AXIS

T = TypeVar("T")


def make_mesh(**sizes: int) -> Mesh:
    """Returns a mesh over every device, whose batch axis takes the devices that are left.

    For example, `make_mesh(model=2)` has the axes (batch, model).
    Unlike `jax.make_mesh`, it leaves the layout of unconstrained arrays to the compiler in every
    version of JAX, and keeps the devices in order.
    """
    count, asked = jax.device_count(), math.prod(sizes.values())
    sizes = sizes if BATCH_AXIS in sizes else {BATCH_AXIS: count // max(asked, 1), **sizes}
    if min(sizes.values()) < 1 or math.prod(sizes.values()) != count:
        raise ValueError(
            f"A mesh of {sizes} does not fit {count} devices. Choose sizes that multiply to "
            f"{count}, or set JAX_NUM_CPU_DEVICES to simulate more devices."
        )
    return Mesh(np.reshape(jax.devices(), tuple(sizes.values())), tuple(sizes))


def replicated(mesh: Mesh | None = None) -> NamedSharding:
    """Returns the sharding that puts a whole copy on each device."""
    return NamedSharding(mesh or make_mesh(), PartitionSpec())


def batch_sharded(mesh: Mesh | None = None) -> NamedSharding:
    """Returns the sharding of the leading axis along the mesh's batch axis."""
    return NamedSharding(mesh or make_mesh(), PartitionSpec(BATCH_AXIS))


def constrain(tree: T, spec: PartitionSpec) -> T:
    """Asks for every leaf to be laid out by `spec` on the mesh in use, if there is one.

    Axes that a surrounding `shard_map` has already split are left out of `spec`.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        try:  # The older `with mesh:` shows in no other way.
            return jax.lax.with_sharding_constraint(tree, spec)
        except RuntimeError:
            return tree
    if not (mesh.auto_axes or mesh.explicit_axes):
        return tree

    def without_manual(entry: object) -> object:
        if entry is None or entry is PartitionSpec.UNCONSTRAINED:
            return entry
        names = entry if isinstance(entry, tuple) else (entry,)
        return tuple(name for name in names if name not in mesh.manual_axes) or None

    spec = PartitionSpec(*map(without_manual, spec))
    return jax.lax.with_sharding_constraint(tree, spec) if mesh.auto_axes else reshard(tree, spec)


def print_first(*values: object, **options: Any) -> None:
    """Prints on the first process only."""
    if jax.process_index() == 0:
        print(*values, **options)
