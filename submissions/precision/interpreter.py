"""Evaluates a jaxpr again, with the operations that its plan converts replaced."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
from jax import lax
from jax.extend import core, source_info_util
from jax.sharding import NamedSharding

from .. import _jax_versions
from .fp8 import repeat_ranges
from .plan import Operation, Plan
from .policy import Policy
from .products import low_convolution, low_dot, matmul_sizes

Values = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Evaluates plans. `rows` gives each matmul with delayed scaling its row of `ranges`."""

    rows: Mapping[Operation, int]
    ranges: jax.Array | None

    def run(self, plan: Plan, *inputs: jax.Array) -> list[jax.Array]:
        """Returns the outputs of the plan's jaxpr for these inputs."""
        values = dict(zip(plan.jaxpr.constvars, plan.constants, strict=True))
        values.update(zip(plan.jaxpr.invars, inputs, strict=True))

        def read(variables: Sequence[_jax_versions.Atom]) -> list[jax.Array]:
            return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

        for index, equation in enumerate(plan.jaxpr.eqns):
            # Keep the model's own lines and scopes in errors and profiles.
            source = equation.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            with (
                source_info_util.user_context(source.traceback, name_stack=names),
                equation.ctx.manager,
            ):
                outputs = self._equation(plan, index, read(equation.invars))
            values.update(zip(equation.outvars, outputs, strict=True))
        return read(plan.jaxpr.outvars)

    def _equation(self, plan: Plan, index: int, inputs: Values) -> Values:
        equation, bodies = plan.jaxpr.eqns[index], plan.inner.get(index, ())
        if index in plan.own and plan.own[index].converted:
            return [self._product(plan.own[index], equation, *inputs)]
        if any(body.converts() for body in bodies):
            return _REBUILD[equation.primitive.name](self, equation, inputs, *bodies)
        return _jax_versions.bind(equation, inputs)

    def _product(
        self, operation: Operation, equation: core.JaxprEqn, lhs: jax.Array, rhs: jax.Array
    ) -> jax.Array:
        policy, result = Policy(operation.mode), _jax_versions.array_type(equation.outvars[0])
        if operation.kind == "convolution":
            return low_convolution(policy, equation, lhs, rhs).astype(result.dtype)
        row = self.rows.get(operation)
        ranges = None if self.ranges is None or row is None else self.ranges[row]
        dimensions = equation.params["dimension_numbers"]
        dot: Callable[..., jax.Array] = functools.partial(
            low_dot, policy, dimensions, matmul_sizes(equation)
        )
        if result.sharding.mesh.explicit_axes:
            # Reshapes of sharded axes have no explicit rule, so leave the inside to the compiler.
            dot = jax.sharding.auto_axes(
                dot, axes=result.sharding.mesh.explicit_axes, out_sharding=result.sharding
            )
        return dot(lhs, rhs, ranges).astype(result.dtype)

    def with_ranges(self, ranges: jax.Array | None) -> "Interpreter":
        """Returns an interpreter with other fp8 ranges, or with `None` for current scaling."""
        return dataclasses.replace(self, ranges=ranges)


def _call(outer: Interpreter, equation: core.JaxprEqn, inputs: Values, body: Plan) -> Values:
    """Inlines a jit, and keeps the shardings that it asked for."""

    def constrained(values: Values, key: str) -> Values:
        pairs = zip(values, equation.params.get(key, [None] * len(values)), strict=True)
        return [
            lax.with_sharding_constraint(x, s) if isinstance(s, NamedSharding) else x
            for x, s in pairs
        ]

    return constrained(outer.run(body, *constrained(inputs, "in_shardings")), "out_shardings")


def _remat(outer: Interpreter, equation: core.JaxprEqn, inputs: Values, body: Plan) -> Values:
    options = {key: equation.params[key] for key in ("policy", "prevent_cse")}
    return jax.checkpoint(lambda *xs: outer.run(body, *xs), **options)(*inputs)


def _scan(outer: Interpreter, equation: core.JaxprEqn, inputs: Values, body: Plan) -> Values:
    start, count = _jax_versions.scan_counts(equation)
    options = {key: equation.params[key] for key in ("length", "reverse", "unroll")}
    ranges = None if outer.ranges is None else repeat_ranges(outer.ranges, options["length"])

    def iteration(
        carry: list[jax.Array], sliced: tuple[Values, jax.Array | None]
    ) -> tuple[list[jax.Array], Values]:
        slices, own_ranges = sliced
        outputs = outer.with_ranges(own_ranges).run(body, *inputs[:start], *carry, *slices)
        return outputs[:count], outputs[count:]

    carry, xs = list(inputs[start : start + count]), inputs[start + count :]
    last, stacked = lax.scan(iteration, carry, (xs, ranges), **options)
    return [*last, *stacked]


def _while(
    outer: Interpreter, equation: core.JaxprEqn, inputs: Values, test: Plan, body: Plan
) -> Values:
    split = equation.params["cond_nconsts"]
    start = split + equation.params["body_nconsts"]
    inner = outer.with_ranges(None)  # There is no backward pass to report an amax.
    return lax.while_loop(
        lambda carry: inner.run(test, *inputs[:split], *carry)[0],
        lambda carry: inner.run(body, *inputs[split:start], *carry),
        list(inputs[start:]),
    )


def _cond(outer: Interpreter, equation: core.JaxprEqn, inputs: Values, *branches: Plan) -> Values:
    return lax.switch(inputs[0], [functools.partial(outer.run, b) for b in branches], *inputs[1:])


def _shard_map(outer: Interpreter, equation: core.JaxprEqn, inputs: Values, body: Plan) -> Values:
    inner = outer.with_ranges(None)  # Each shard scales by its own amax.
    options = {key: equation.params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    axes = _jax_versions.manual_axes(equation)
    mapped = jax.shard_map(lambda *xs: tuple(inner.run(body, *xs)), axis_names=axes, **options)
    return mapped(*inputs)


_REBUILD: dict[str, Callable[..., Values]] = {
    **dict.fromkeys(("jit", "pjit", "closed_call"), _call),
    **dict.fromkeys(("remat2", "checkpoint"), _remat),
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
}
