"""Meshes and layouts, and the operators of tensor parallelism."""

from .mesh import batch_sharded, constrain, make_mesh, print_first, replicated
from .norms import clip_by_global_norm, global_norm
from .operators import copy_to_shards, gather_shards, sum_shards, take_shard

__all__ = [
    "batch_sharded",
    "clip_by_global_norm",
    "constrain",
    "copy_to_shards",
    "gather_shards",
    "global_norm",
    "make_mesh",
    "print_first",
    "replicated",
    "sum_shards",
    "take_shard",
]
