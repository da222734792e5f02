"""Chooses the axis along which a parameter, or a stack of matrices, is sharded."""

import math
from collections.abc import Sequence

from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

BATCH_AXIS = "batch"


def shard_one_axis(shape: Sequence[int], mesh: Mesh | AbstractMesh) -> NamedSharding:
    """Returns a sharding of one axis along the mesh's batch axis.

    It takes the first axis if the devices divide it, and else the last that they divide. If there
    is none, each device keeps a whole copy.
    """
    fits = [axis for axis, size in enumerate(shape) if size % mesh.shape[BATCH_AXIS] == 0]
    if not fits:
        return NamedSharding(mesh, PartitionSpec())
    axis = 0 if 0 in fits else fits[-1]
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, BATCH_AXIS))


def shard_stack(shape: Sequence[int], mesh: Mesh | AbstractMesh) -> NamedSharding:
    """Returns a sharding of a stack of matrices over as many groups of devices as divide it.

    Within a group, each matrix is sharded by rows, or else by columns. Whole matrices are best,
    since their products and decompositions then need no communication.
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
