"""Decides, for each matmul and convolution in a jaxpr, which precision it gets and why."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .. import _jax_versions
from .policy import Policy
from .products import matmul_sizes

_KINDS = {
    "dot_general": "matmul",
    "conv_general_dilated": "convolution",
    "ragged_dot_general": "ragged matmul",
}
_CALLS = ("jit", "pjit", "closed_call", "remat2", "checkpoint", "shard_map")
_FP8_MULTIPLE = 16  # GPUs multiply fp8 in tiles of this size.


@dataclasses.dataclass(eq=False)
class Operation:
    """One matmul or convolution.

    Attributes:
        name: The named scopes around it, such as flax's module path.
        kind: "matmul" or "convolution".
        shapes: Those of its two operands.
        flops: In the forward pass, over all iterations of any scan. A while loop counts once,
            and every branch of a cond counts.
        backward_flops: For the operands that depend on a parameter.
        mode: The precision that it runs in.
        reason: Why that is not the policy's, or "" if it is.
        converted: Whether autocast changes it.
    """

    name: str
    kind: str
    shapes: tuple[tuple[int, ...], ...]
    flops: int
    backward_flops: int
    mode: str
    reason: str
    converted: bool


@dataclasses.dataclass
class Plan:
    """The decisions for one jaxpr, by the index of the equation."""

    jaxpr: core.Jaxpr
    constants: Sequence[jax.Array]
    own: dict[int, Operation] = dataclasses.field(default_factory=dict)
    inner: dict[int, list["Plan"]] = dataclasses.field(default_factory=dict)
    dependent_outputs: list[bool] = dataclasses.field(default_factory=list)

    def operations(self) -> Iterator[Operation]:
        """Yields the matmuls and convolutions in their order, with those of inner jaxprs."""
        for index in sorted({*self.own, *self.inner}):
            if index in self.own:
                yield self.own[index]
            for plan in self.inner.get(index, ()):
                yield from plan.operations()

    def converts(self) -> bool:
        """Returns whether autocast changes any operation in it."""
        return any(operation.converted for operation in self.operations())


@dataclasses.dataclass(frozen=True)
class _Scope:
    policy: Policy
    name: str = ""
    iterations: int = 1
    reason_to_keep: str = ""  # Why nothing in here may be rewritten, if so.


def make_plan(jaxpr: _jax_versions.Jaxpr, policy: Policy) -> Plan:
    """Returns the plan for a jaxpr whose inputs are the parameters, and nothing else."""
    return _plan(jaxpr, [True] * len(_jax_versions.open_jaxpr(jaxpr)[0].invars), _Scope(policy))


def _plan(closed: _jax_versions.Jaxpr, dependent_inputs: Sequence[bool], scope: _Scope) -> Plan:
    plan = Plan(*_jax_versions.open_jaxpr(closed))
    dependent = {v for v, flag in zip(plan.jaxpr.invars, dependent_inputs, strict=True) if flag}

    def depends(variables: Sequence[_jax_versions.Atom]) -> list[bool]:
        return [isinstance(v, core.Var) and v in dependent for v in variables]

    for index, equation in enumerate(plan.jaxpr.eqns):
        inputs = depends(equation.invars)
        outputs = [any(inputs)] * len(equation.outvars)
        if equation.primitive.name in _KINDS:
            plan.own[index] = _decide(equation, inputs, _enter(scope, equation))
        elif _jax_versions.inner_jaxprs(equation):
            plan.inner[index], outputs = _plan_inner(equation, inputs, _enter(scope, equation))
        dependent.update(v for v, flag in zip(equation.outvars, outputs, strict=True) if flag)
    plan.dependent_outputs = depends(plan.jaxpr.outvars)
    return plan


def _enter(scope: _Scope, equation: core.JaxprEqn) -> _Scope:
    name = "/".join(filter(None, (scope.name, str(equation.source_info.name_stack))))
    return dataclasses.replace(scope, name=name)


def _plan_inner(
    equation: core.JaxprEqn, inputs: list[bool], scope: _Scope
) -> tuple[list[Plan], list[bool]]:
    """Plans an equation's bodies, and says which of its outputs depend on a parameter."""
    name, params = equation.primitive.name, equation.params
    bodies = _jax_versions.inner_jaxprs(equation)
    if name in _CALLS:
        plan = _plan(bodies[0], inputs, scope)
        return [plan], plan.dependent_outputs
    if name == "scan":
        scope = dataclasses.replace(scope, iterations=scope.iterations * params["length"])
        start, count = _jax_versions.scan_counts(equation)
        plan, carry = _plan_loop(bodies[0], inputs, start, count, scope)
        return [plan], carry + plan.dependent_outputs[len(carry) :]
    if name == "while":
        split, start = params["cond_nconsts"], params["body_nconsts"]
        body, carry = _plan_loop(
            params["body_jaxpr"], inputs[split:], start, len(equation.outvars), scope
        )
        return [_plan(params["cond_jaxpr"], inputs[:split] + carry, scope), body], carry
    if name == "cond" and not params.get("branches_platforms"):
        plans = [_plan(branch, inputs[1:], scope) for branch in bodies]
        by_output = zip(*(plan.dependent_outputs for plan in plans), strict=True)
        return plans, [inputs[0] or any(flags) for flags in by_output]

    has_rule = name.startswith(("custom_jvp", "custom_vjp"))
    reason = "its function has a custom derivative rule" if has_rule else f"it is inside {name}"
    scope = dataclasses.replace(scope, reason_to_keep=scope.reason_to_keep or reason)
    plans = [
        _plan(b, [any(inputs)] * len(_jax_versions.open_jaxpr(b)[0].invars), scope) for b in bodies
    ]
    return plans, [any(inputs)] * len(equation.outvars)


def _plan_loop(
    body: _jax_versions.Jaxpr, inputs: list[bool], start: int, count: int, scope: _Scope
) -> tuple[Plan, list[bool]]:
    """Repeats until stable: a carry of zeros may depend on a parameter after one iteration."""
    carry = inputs[start : start + count]
    while True:
        plan = _plan(body, inputs[:start] + carry + inputs[start + count :], scope)
        after = [a or b for a, b in zip(carry, plan.dependent_outputs, strict=False)]
        if after == carry:
            return plan, carry
        carry = after


def _decide(equation: core.JaxprEqn, dependent: list[bool], scope: _Scope) -> Operation:
    lhs, rhs, result = (
        _jax_versions.array_type(v) for v in (*equation.invars[:2], *equation.outvars)
    )
    kind = _KINDS[equation.primitive.name]
    if kind == "convolution":
        depth = rhs.size // max(rhs.shape[equation.params["dimension_numbers"].rhs_spec[0]], 1)
    else:
        depth = matmul_sizes(equation)[2] if kind == "matmul" else lhs.shape[-1]
    flops = 2 * math.prod(result.shape) * depth * scope.iterations

    mode, reason = scope.policy.mode, _reason_to_keep(equation, any(dependent), scope)
    converted = not reason and mode != "float32"
    if not converted:
        mode = max(lhs.dtype, rhs.dtype, key=lambda dtype: dtype.itemsize).name
    elif scope.policy.is_fp8 and (reason := _reason_against_fp8(equation)):
        mode = "bfloat16"
    return Operation(
        name=scope.name,
        kind=kind,
        shapes=(lhs.shape, rhs.shape),
        flops=flops,
        backward_flops=flops * sum(dependent[:2]),
        mode=mode,
        reason=reason,
        converted=converted,
    )


def _reason_to_keep(equation: core.JaxprEqn, dependent: bool, scope: _Scope) -> str:
    dtypes = [_jax_versions.array_type(v).dtype for v in (*equation.invars, *equation.outvars)]
    precision = equation.params["precision"]
    if not dependent:
        return "it depends on no parameter"
    if scope.reason_to_keep:
        return scope.reason_to_keep
    if equation.primitive.name == "ragged_dot_general":
        return "ragged matmuls are not converted"
    if odd := [d for d in dtypes if d not in (jnp.float32, jnp.bfloat16, jnp.float16)]:
        return f"it works on {odd[0].name}"
    asked = precision if isinstance(precision, tuple) else (precision,)
    if any(level not in (None, lax.Precision.DEFAULT) for level in asked):
        return "the model asks for a precision of its own"
    if equation.primitive.name == "dot_general" and not equation.params["dimension_numbers"][0][0]:
        return "it is an elementwise or outer product"
    return ""


def _reason_against_fp8(equation: core.JaxprEqn) -> str:
    if equation.primitive.name != "dot_general":
        return "fp8 has no convolution gradients"
    batch, *sizes = matmul_sizes(equation)
    if batch != 1:
        return "fp8 is not used for batched matmuls, such as attention's"
    if any(size % _FP8_MULTIPLE for size in sizes):
        return f"fp8 needs dimensions that divide by {_FP8_MULTIPLE}"
    return ""
