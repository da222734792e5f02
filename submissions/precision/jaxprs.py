"""Reads and evaluates jaxprs, whose form differs between the versions of JAX."""

from collections.abc import Sequence
from typing import TypeAlias, cast

import jax
from jax.extend import core

Jaxpr: TypeAlias = core.Jaxpr | core.ClosedJaxpr
Atom: TypeAlias = core.Var | core.Literal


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
    """A jaxpr and its constants, whether or not this version wraps the two together."""
    return cast(core.Jaxpr, getattr(jaxpr, "jaxpr", jaxpr)), getattr(jaxpr, "consts", ())


def inner_jaxprs(equation: core.JaxprEqn) -> list[Jaxpr]:
    values = (v if isinstance(v, tuple) else (v,) for v in equation.params.values())
    return [x for group in values for x in group if isinstance(x, (core.Jaxpr, core.ClosedJaxpr))]


def scan_counts(equation: core.JaxprEqn) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many are carried."""
    if "num_consts" in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carry, _ = equation.params["ft_in"].unpack()
    return len(constants), len(carry)


def manual_axes(equation: core.JaxprEqn) -> frozenset[str]:
    """The mesh axes that a shard_map takes over."""
    return equation.params.get("newly_manual_axes") or equation.params["manual_axes"]
