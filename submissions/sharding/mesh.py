"""The one-dimensional mesh over every device, and the two layouts on it."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

BATCH_AXIS = "batch"


def _mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), (BATCH_AXIS,))


def replicated() -> NamedSharding:
    """A whole copy on each device."""
    return NamedSharding(_mesh(), PartitionSpec())


def batch_sharded() -> NamedSharding:
    """The leading axis split evenly over the devices."""
    return NamedSharding(_mesh(), PartitionSpec(BATCH_AXIS))
