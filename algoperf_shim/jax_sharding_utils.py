"""The names of the official `algoperf.jax_sharding_utils`."""

from typing import TypeVar

import jax

from submissions import sharding

T = TypeVar("T")

get_replicate_sharding = sharding.replicated
get_batch_dim_sharding = sharding.batch_sharded


def replicate(x: T) -> T:
    """Puts a whole copy of each leaf on every device."""
    return jax.device_put(x, sharding.replicated())


def shard_along_batch_dim(x: T) -> T:
    """Splits each leaf's leading axis over the devices."""
    return jax.device_put(x, sharding.batch_sharded())


def display_shard_info(x: jax.Array) -> None:
    """Prints which slice of an array each local device holds."""
    for shard in x.addressable_shards:
        print(f"{shard.device}: slice {shard.index}, replica {shard.replica_id}")
