"""The differences between JAX versions, all in one place."""

from collections.abc import Sequence
from typing import Any

from jax.extend import core


def bind(equation: core.JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Evaluates one equation as it stands."""
    params: Any = equation.primitive.get_bind_params(equation.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    result = equation.primitive.bind(*functions, *inputs, **params)
    return list(result) if equation.primitive.multiple_results else [result]


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """A jaxpr and its constants, whether or not this version wraps the two together."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def inner_jaxprs(equation: core.JaxprEqn) -> list[Any]:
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
