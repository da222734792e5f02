"""The names of the official `algoperf.jax_sharding_utils`."""

from typing import Any

import jax

from submissions import sharding

get_replicate_sharding = sharding.replicated
get_batch_dim_sharding = sharding.batch_sharded


def replicate(x: Any) -> Any:
    """Puts a whole copy of each leaf on every device."""
    return jax.device_put(x, sharding.replicated())


def shard_along_batch_dim(x: Any) -> Any:
    """Splits each leaf's leading axis over the devices."""
    return jax.device_put(x, sharding.batch_sharded())


def display_shard_info(x: jax.Array) -> None:
    for shard in x.addressable_shards:
        print(f"{shard.device}: slice {shard.index}, replica {shard.replica_id}")
