"""Meshes and layouts for data-parallel training."""

from .mesh import batch_sharded, replicated

__all__ = ["batch_sharded", "replicated"]
