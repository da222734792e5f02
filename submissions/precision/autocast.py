"""Runs a function's matmuls and convolutions in low precision, without editing the function."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from .._jax_versions import Jaxpr
from .casts import cast_floats, to_f32
from .effects import PureCall
from .interpreter import Interpreter
from .plan import Operation, make_plan
from .policy import Policy

P = ParamSpec("P")
R = TypeVar("R")


def autocast(
    fn: Callable[P, R],
    policy: Policy | DTypeLike,
    *,
    params_argnums: int | Sequence[int] = 0,
    fp8_ranges: jax.Array | None = None,
) -> Callable[P, R]:
    """Returns `fn` with the operands of each matmul and convolution cast, forward and backward.

    Its arguments, its results and all other operations keep their dtypes. It is traced at each
    call, so jit it. What it changes in NNX objects, dicts and lists among its arguments is kept.
    Its first derivative must be in reverse mode, and fp8 has no second one.

    Args:
        fn: Any function that JAX can trace.
        policy: A `Policy`, or anything that names a mode.
        params_argnums: The positional arguments that hold parameters. An operation that depends
            on none of them is preprocessing, and is left alone.
        fp8_ranges: For delayed scaling; see `DelayedScaling`. Without it, scaling is current.
    """
    policy = _as_policy(policy)
    if policy.mode == "float32":
        return fn
    if policy.cast == "tree":
        return _with_cast_trees(fn, policy)

    @functools.wraps(fn)
    def converted(*args: P.args, **kwargs: P.kwargs) -> R:
        call = PureCall(fn, args, kwargs)
        jaxpr, shapes, params = _trace(call.run, params_argnums, call.args, call.kwargs)
        plan = make_plan(jaxpr, policy)
        scaled = [op for op in plan.operations() if op.converted and Policy(op.mode).is_fp8]
        capacity = 0 if fp8_ranges is None else len(fp8_ranges)
        rows = {op: row for row, op in enumerate(scaled[:capacity])}
        outputs = Interpreter(rows, fp8_ranges).run(plan, *params)
        return call.finish(*jax.tree.unflatten(jax.tree.structure(shapes), outputs))

    return converted


def explain(
    fn: Callable[P, object], policy: Policy | DTypeLike, *, params_argnums: int | Sequence[int] = 0
) -> Callable[P, list[Operation]]:
    """Returns a function that traces `fn` and lists what `autocast` does to each operation."""
    policy = _as_policy(policy)
    if policy.cast == "tree":
        fn, policy = _with_cast_trees(fn, policy), Policy()

    def operations(*args: P.args, **kwargs: P.kwargs) -> list[Operation]:
        call = PureCall(fn, args, kwargs)
        jaxpr, _, _ = _trace(call.run, params_argnums, call.args, call.kwargs)
        return list(make_plan(jaxpr, policy).operations())

    return operations


def _as_policy(policy: Policy | DTypeLike) -> Policy:
    return policy if isinstance(policy, Policy) else Policy(policy)


def _with_cast_trees(fn: Callable[P, R], policy: Policy) -> Callable[P, R]:
    @functools.wraps(fn)
    def converted(*args: P.args, **kwargs: P.kwargs) -> R:
        call = PureCall(fn, args, kwargs)
        low_args, low_kwargs = cast_floats((call.args, call.kwargs), policy.forward_dtype)
        return call.finish(*to_f32(call.run(*low_args, **low_kwargs)))

    return converted


def _trace(
    fn: Callable[..., object],
    argnums: int | Sequence[int],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> tuple[Jaxpr, object, list[jax.Array]]:
    """Traces `fn` with only the parameters' arrays as inputs, so others may be of any type."""
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-len(args) <= position < len(args) for position in positions):
        raise TypeError(
            f"params_argnums is {argnums}, but the call has {len(args)} positional arguments. "
            "Pass the parameters by position."
        )
    leaves, structure = jax.tree.flatten([args[position] for position in positions])
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, (jax.Array, np.ndarray))}

    def flat(*tracers: jax.Array) -> object:
        traced = dict(zip(arrays, tracers, strict=True))
        trees = jax.tree.unflatten(structure, [traced.get(i, x) for i, x in enumerate(leaves)])
        full = list(args)
        for position, tree in zip(positions, trees, strict=True):
            full[position] = tree
        return fn(*full, **kwargs)

    jaxpr, shapes = jax.make_jaxpr(flat, return_shape=True)(*arrays.values())
    return jaxpr, shapes, [leaves[i] for i in arrays]
