"""Meshes, and the ways in which an array is laid out on one."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from .._jax_versions import reshard

T = TypeVar("T")

BATCH_AXIS = "batch"


def make_mesh(**sizes: int) -> Mesh:
    """A mesh over every device: `make_mesh(model=2)` is (batch, model), with batch taking the rest.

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
    """A whole copy on each device."""
    return NamedSharding(mesh or make_mesh(), PartitionSpec())


def batch_sharded(mesh: Mesh | None = None) -> NamedSharding:
    """The leading axis split evenly along the mesh's batch axis."""
    return NamedSharding(mesh or make_mesh(), PartitionSpec(BATCH_AXIS))


def shard_one_axis(shape: Sequence[int], mesh: Mesh | AbstractMesh) -> NamedSharding:
    """One axis split along the mesh's batch axis: the first, or else the last that divides.

    If none divides, each device keeps a whole copy.
    """
    fits = [axis for axis, size in enumerate(shape) if size % mesh.shape[BATCH_AXIS] == 0]
    if not fits:
        return NamedSharding(mesh, PartitionSpec())
    axis = 0 if 0 in fits else fits[-1]
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, BATCH_AXIS))


def shard_stack(shape: Sequence[int], mesh: Mesh | AbstractMesh) -> NamedSharding:
    """For a stack of matrices: deals them out to as many groups of devices as it evenly can.

    The devices of a group share each of its matrices, by rows or else by columns. Whole matrices
    are best, since their products and decompositions then need no communication.
    """
    groups = math.gcd(shape[0], mesh.size)
    if groups == mesh.size:
        return NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    sizes, names = (groups, mesh.size // groups), ("matrices", "within")
    grid: Mesh | AbstractMesh = AbstractMesh(sizes, names, axis_types=(AxisType.Auto,) * 2)
    if isinstance(mesh, Mesh):
        grid = Mesh(mesh.devices.reshape(sizes), names)
    fits = [axis for axis in (1, 2) if shape[axis] % (mesh.size // groups) == 0]
    within = [*[None] * (fits[0] - 1), "within"] if fits else []
    return NamedSharding(grid, PartitionSpec("matrices", *within))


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
    """`print`, on the first process only."""
    if jax.process_index() == 0:
        print(*values, **options)
