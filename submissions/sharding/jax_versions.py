"""How the versions of JAX differ on resharding, traces, and the types of values in `shard_map`."""

import importlib
from collections.abc import Hashable

import jax
from jax import lax
from jax.extend import core

reshard = getattr(jax, "reshard", None) or vars(jax.sharding)["reshard"]
# It returns equal values within one trace, and another inside a branch or a loop.
trace_state = vars(core).get("get_opaque_trace_state") or vars(jax.core)["get_opaque_trace_state"]


def varying_axes(x: jax.Array) -> frozenset[Hashable]:
    """The axes along which `x` may differ between shards. Always none if `check_vma` is off."""
    kind = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def to_varying(x: jax.Array, axis_name: Hashable) -> jax.Array:
    if hasattr(lax, "pcast"):
        return lax.pcast(x, axis_name, to="varying")
    return vars(lax)["pvary"](x, axis_name)


def gather_invariant(x: jax.Array, axis_name: Hashable, axis: int) -> jax.Array:
    """An all-gather whose result is known to be the same on every shard."""
    if hasattr(lax, "all_gather_invariant"):
        return lax.all_gather_invariant(x, axis_name, axis=axis, tiled=True)
    if jax.__version_info__ < (0, 10):  # From 0.8.2 on, it had no public name for a while.
        gather = importlib.import_module("jax._src.lax.parallel").all_gather_invariant
        return gather(x, axis_name, axis=axis, tiled=True)
    return lax.all_gather(x, axis_name, axis=axis, tiled=True, to="invarying")
