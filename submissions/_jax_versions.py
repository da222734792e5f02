"""Every difference between the versions of JAX: in jaxprs, resharding, traces and `shard_map`."""

import importlib
from collections.abc import Hashable, Sequence
from typing import TypeAlias, cast

import jax
from jax import lax
from jax.extend import core

Jaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr
Atom: TypeAlias = core.Var | core.Literal

reshard = getattr(jax, "reshard", None) or vars(jax.sharding)["reshard"]
# It returns equal values within one trace, and another inside a branch or a loop.
trace_state = vars(core).get("get_opaque_trace_state") or vars(jax.core)["get_opaque_trace_state"]


def array_type(atom: Atom) -> jax.core.ShapedArray:
    """Returns the shape and dtype of an operand or result that is an array."""
    return cast(jax.core.ShapedArray, atom.aval)


def bind(equation: core.JaxprEqn, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """Evaluates one equation as it stands."""
    params = equation.primitive.get_bind_params(equation.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    result = equation.primitive.bind(*functions, *inputs, **params)
    return list(result) if equation.primitive.multiple_results else [result]


def open_jaxpr(jaxpr: Jaxpr) -> tuple[core.Jaxpr, Sequence[jax.Array]]:
    """Returns a jaxpr and its constants, whether or not this version wraps the two together."""
    return cast(core.Jaxpr, getattr(jaxpr, "jaxpr", jaxpr)), getattr(jaxpr, "consts", ())


def inner_jaxprs(equation: core.JaxprEqn) -> list[Jaxpr]:
    """Returns the jaxprs among an equation's parameters, such as a loop's body."""
    values = (v if isinstance(v, tuple) else (v,) for v in equation.params.values())
    return [x for group in values for x in group if isinstance(x, (core.Jaxpr, core.ClosedJaxpr))]


def scan_counts(equation: core.JaxprEqn) -> tuple[int, int]:
    """Returns how many of a scan's inputs are constants, and how many are carried."""
    if "num_consts" in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carry, _ = equation.params["ft_in"].unpack()
    return len(constants), len(carry)


def manual_axes(equation: core.JaxprEqn) -> frozenset[str]:
    """Returns the mesh axes that a shard_map takes over."""
    return equation.params.get("newly_manual_axes") or equation.params["manual_axes"]


def varying_axes(x: jax.Array) -> frozenset[Hashable]:
    """Returns the axes along which `x` may differ between shards: none if `check_vma` is off."""
    kind = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def to_varying(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """Returns `x`, typed as differing between the shards of this axis."""
    if hasattr(lax, "pcast"):
        return lax.pcast(x, axis_name, to="varying")
    return vars(lax)["pvary"](x, axis_name)


def gather_invariant(x: jax.Array, axis_name: Hashable, axis: int) -> jax.Array:
    """Returns an all-gather whose result is known to be the same on every shard."""
    if hasattr(lax, "all_gather_invariant"):
        return lax.all_gather_invariant(x, axis_name, axis=axis, tiled=True)
    if jax.__version_info__ < (0, 10):  # From 0.8.2 on, it had no public name for a while.
        gather = importlib.import_module("jax._src.lax.parallel").all_gather_invariant
        return gather(x, axis_name, axis=axis, tiled=True)
    return lax.all_gather(x, axis_name, axis=axis, tiled=True, to="invarying")
