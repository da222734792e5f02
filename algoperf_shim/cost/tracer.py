"""Interprets a traced step operation by operation, and adds up the cost of each."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from submissions import _jax_versions
from submissions._jax_versions import array_type

from . import a100
from .counter import CostCounter, Value, ValueByStep, value_like
from .stand_in import GRADIENT

_VIEWS = {"reshape", "squeeze", "transpose", "copy", "copy_p", "name", "pvary", "stop_gradient"}
_PARTS = {"slice", "dynamic_slice", "gather", "split", "unstack"}
_REDUCTIONS = ("reduce", "arg", "cum")
_UNFUSED = ("concatenate", "stack", "sort", "top_k", "scatter", "dynamic_update_slice", "fft")
_ONE_AT_A_TIME = {"qr", "eigh", "svd", "eig", "schur", "geqrf", "householder_product", "hessenberg"}
# Each solver's FLOPs, as a multiple of the matrix's entries times its side.
_BATCHED_SOLVERS = {
    "cholesky": 1 / 3,
    "lu": 2 / 3,
    "triangular_solve": 1,
}
_COLLECTIVES = ("psum", "pmax", "pmin", "ppermute", "all_", "reduce_scatter")
_SMALL = 64  # Arrays of up to so many entries have their values computed for each simulated step.
_ASSUMED_ITERATIONS = 10  # Of a `while_loop`, whose length a trace does not show.


class CostTracer:
    """Interprets one jaxpr for many consecutive steps at once, and counts their mean cost.

    It computes the small values, such as step counts, to learn how often each branch is taken.

    Attributes:
        waits: For each step, whether the host waits for the device in it.
        due: For each step, whether it takes a branch that does work.
    """

    def __init__(self, runs: np.ndarray) -> None:
        """Starts a count, where `runs` says for each step whether it runs this program at all."""
        self.counter = CostCounter(weight=float(runs.mean()))
        self.waits = np.zeros_like(runs)
        self.due = np.zeros_like(runs)
        self._reached = runs  # The steps that come to the current operation.

    def jaxpr(self, closed: _jax_versions.Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        """Counts the cost of a closed jaxpr, and returns its outputs."""
        jaxpr, constants = _jax_versions.open_jaxpr(closed)
        return self.jaxpr_with_constants(jaxpr, constants, inputs)

    def jaxpr_with_constants(
        self, jaxpr: core.Jaxpr, constants: Sequence[jax.Array], inputs: Sequence[Value]
    ) -> list[Value]:
        """Counts the cost of a jaxpr with these constants, and returns its outputs."""
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = self._constant(variable, constant)

        def read(atom: _jax_versions.Atom) -> Value:
            return (
                self._constant(atom, atom.val) if isinstance(atom, core.Literal) else values[atom]
            )

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def constant_by_step(self, array: jax.typing.ArrayLike) -> ValueByStep:
        """Returns the `ValueByStep` of an array that is the same at every step."""
        return lambda: jnp.broadcast_to(array, (len(self.waits), *np.shape(array)))

    def _constant(self, atom: _jax_versions.Atom, array: jax.Array) -> Value:
        value = value_like(array_type(atom))
        if math.prod(array_type(atom).shape) <= _SMALL and isinstance(
            array_type(atom).dtype, np.dtype
        ):
            value.by_step = self.constant_by_step(np.asarray(array, array_type(atom).dtype))
        return value

    def _equation(self, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
        name, counter = equation.primitive.name, self.counter
        results = [_result(array_type(variable), operands) for variable in equation.outvars]
        if name == "name" and equation.params["name"] == GRADIENT:
            return [counter.store(value_like(array_type(equation.outvars[0])), 0, is_scratch=False)]
        if name == "sharding_constraint":
            return [
                self.resharded(
                    operands[0], array_type(equation.outvars[0]), equation.params["sharding"]
                )
            ]
        if bodies := _jax_versions.inner_jaxprs(equation):
            if name in ("cond", "scan", "while", "shard_map"):
                return getattr(self, f"_{name}")(equation, operands, results)
            if len(bodies) == 1 and len(_jax_versions.open_jaxpr(bodies[0])[0].invars) == len(
                operands
            ):
                return self.jaxpr(bodies[0], operands)
        if name == "dot_general":
            self._matmul(equation, operands, results[0])
        elif name in _ONE_AT_A_TIME or name in _BATCHED_SOLVERS:
            self._decomposition(equation, operands, results)
        elif name.startswith(_COLLECTIVES):
            counter.transfer(counter.library_call(results, operands) / 2, results[0].stage)
        elif "callback" in name or name == "debug_print":
            self._wait()
        elif name.startswith(_REDUCTIONS + _UNFUSED):
            if name.startswith(_REDUCTIONS) and results[0].size < operands[0].size:
                results = [value_like(array_type(variable)) for variable in equation.outvars]
            results = [counter.fused(result, operands) for result in results]
        else:
            _defer(name, results, operands)
        _evaluate_by_step(equation, results, operands)
        return results

    def resharded(
        self, value: Value, array: jax.core.ShapedArray, place: jax.NamedSharding
    ) -> Value:
        """Returns a value under a new sharding, and counts the transfer that this takes.

        Slicing what a device already holds is free.
        """
        resharded = value_like(array, place)
        is_same = value.shards == resharded.shards and value.split_axes in (
            None,
            resharded.split_axes,
        )
        if is_same or value.shards == 1:
            return dataclasses.replace(
                resharded,
                reads=value.reads,
                is_stored=value.is_stored and is_same,
                by_step=value.by_step,
            )
        traffic = self.counter.library_call([resharded], [value])
        self.counter.add(traffic_bytes=traffic)  # It overlaps the transfer, which is slower.
        self.counter.transfer(
            resharded.size / resharded.shards * (1 - 1 / value.shards), resharded.stage
        )
        return resharded

    def _matmul(self, equation: core.JaxprEqn, operands: list[Value], result: Value) -> None:
        left = array_type(equation.invars[0])
        shape = array_type(equation.outvars[0]).shape
        terms = math.prod(left.shape[axis] for axis in equation.params["dimension_numbers"][0][0])
        flops = 2 * terms * math.prod(shape) / result.shards
        is_exact = "HIGHEST" in str(equation.params["precision"])
        precision = "half" if left.dtype.itemsize <= 2 else "exact" if is_exact else "tf32"
        traffic = self.counter.library_call([result], operands)
        if min(operand.shards_per_matrix for operand in operands) > 1:
            # XLA gathers one operand, or sums partial results. Gathering both costs about as much.
            for operand in operands:
                self._gather_matrices(operand)
        seconds = a100.matmul_seconds(flops, precision, traffic) + a100.KERNEL_SECONDS
        self.counter.add(flops=flops, traffic_bytes=traffic, seconds=seconds)

    def _decomposition(
        self, equation: core.JaxprEqn, operands: list[Value], results: list[Value]
    ) -> None:
        """Counts a matrix decomposition. Devices that split a matrix each repeat all of it."""
        name, stack = equation.primitive.name, operands[0]
        *batch, rows, columns = array_type(equation.invars[-1]).shape
        count = math.prod(batch) * stack.shards_per_matrix / stack.shards
        side = array_type(equation.invars[0]).shape[-1]
        self.counter.add(traffic_bytes=self.counter.library_call(results, operands))
        self._gather_matrices(stack)
        if name in _BATCHED_SOLVERS:
            flops = _BATCHED_SOLVERS[name] * count * rows * columns * side
            self.counter.add(flops=flops, seconds=a100.batched_solver_seconds(flops, side))
        else:
            seconds = count * a100.serial_seconds(name, math.sqrt(rows * columns))
            self.counter.add(serial_kernels=count, seconds=seconds)

    def _gather_matrices(self, stack: Value) -> None:
        if stack.shards_per_matrix > 1:
            self.counter.transfer(
                stack.size / stack.shards * (stack.shards_per_matrix - 1), stack.stage
            )

    def _cond(
        self, equation: core.JaxprEqn, operands: list[Value], results: list[Value]
    ) -> list[Value]:
        branches, (index, *inputs) = equation.params["branches"], operands
        if platforms := equation.params.get("branches_platforms"):
            chosen = next(i for i, names in enumerate(platforms) if not names or "cuda" in names)
            return self.jaxpr(branches[chosen], inputs)
        for value in inputs:
            self.counter.stored(value)
        self._wait()
        for number, branch in enumerate(branches):
            # A branch that depends on the data counts as always taken.
            taken = self._reached & (
                np.asarray(index.by_step()) == number if index.by_step else True
            )
            before = self.counter.totals.seconds
            with self._inside(taken, iterations=1):
                found = [self.counter.stored(value) for value in self.jaxpr(branch, inputs)]
            self.due |= taken & (self.counter.totals.seconds > before)
        return [dataclasses.replace(value, by_step=None) for value in found]

    def _scan(
        self, equation: core.JaxprEqn, operands: list[Value], results: list[Value]
    ) -> list[Value]:
        return self._loop(equation.params["jaxpr"], equation.params["length"], operands, results)

    def _while(
        self, equation: core.JaxprEqn, operands: list[Value], results: list[Value]
    ) -> list[Value]:
        self._wait()
        inputs = operands[equation.params["cond_nconsts"] :]
        return self._loop(equation.params["body_jaxpr"], _ASSUMED_ITERATIONS, inputs, results)

    def _loop(
        self,
        body: _jax_versions.Jaxpr,
        iterations: int,
        operands: list[Value],
        results: list[Value],
    ) -> list[Value]:
        variables = _jax_versions.open_jaxpr(body)[0].invars
        inputs = [self._view(v, array_type(x)) for v, x in zip(operands, variables, strict=True)]
        with self._inside(self._reached, iterations):
            found = [self.counter.stored(value) for value in self.jaxpr(body, inputs)]
        self.counter.touch(operands)
        pairs = zip(found, results, strict=True)
        return [dataclasses.replace(value, size=r.size, by_step=None) for value, r in pairs]

    def _shard_map(
        self, equation: core.JaxprEqn, operands: list[Value], results: list[Value]
    ) -> list[Value]:
        """Counts a `shard_map`. Its body has one device's shapes, so nothing in it is sharded."""
        body = _jax_versions.open_jaxpr(equation.params["jaxpr"])[0]
        inputs = [
            self.counter.store(
                value_like(array_type(variable)), self.counter.stored(value).stage, False
            )
            for value, variable in zip(operands, body.invars, strict=True)
        ]
        found = [self.counter.stored(value) for value in self.jaxpr(body, inputs)]
        self.counter.touch(operands + found)
        return [
            self.counter.store(Value(whole.size, shards=round(whole.size / part.size)), part.stage)
            for part, whole in zip(found, results, strict=True)
        ]

    def _view(self, value: Value, array: jax.core.ShapedArray) -> Value:
        """Returns what a loop's body sees of an operand: all of it, or one slice."""
        size = value_like(array).size
        whole = self.counter.stored(value)
        reads = {(buffer, object()): min(size, read) for (buffer, _), read in whole.reads.items()}
        return dataclasses.replace(whole, size=size, reads=reads, by_step=None)

    def _wait(self) -> None:
        self.waits |= self._reached

    @contextlib.contextmanager
    def _inside(self, reached: np.ndarray, iterations: int) -> Iterator[None]:
        """Enters a branch that only some steps reach, or a loop's body."""
        before = self._reached, self.counter.weight
        self.counter.weight *= iterations * int(reached.sum()) / max(int(self._reached.sum()), 1)
        self._reached = reached
        yield
        self._reached, self.counter.weight = before


def _result(array: jax.core.ShapedArray, operands: list[Value]) -> Value:
    """Returns the value of a result, sharded as its most finely sharded operand is."""
    result = value_like(array)
    if operands and array.shape:
        finest = max(operands, key=lambda operand: (operand.shards, operand.size))
        result.shards, result.shards_per_matrix = finest.shards, finest.shards_per_matrix
        result.split_axes = finest.split_axes if finest.size == result.size else None
    return result


def _defer(name: str, results: list[Value], operands: list[Value]) -> None:
    """Notes what elementwise work and changes of shape would read, and adds no kernel."""
    for result in results:
        result.reads = {key: size for operand in operands for key, size in operand.reads.items()}
        result.is_stored = name in _VIEWS and operands[0].is_stored
        if name in _PARTS:
            fraction = result.size / max(operands[0].size, 1)
            part = object()
            result.reads = {
                (buffer, (old, part)): size * fraction
                for (buffer, old), size in result.reads.items()
            }
        if name in ("reshape", "transpose"):
            result.split_axes = None


def _evaluate_by_step(equation: core.JaxprEqn, results: list[Value], operands: list[Value]) -> None:
    """Lets small results be computed for each step, if all of their operands can be."""
    operands_by_step = [operand.by_step for operand in operands if operand.by_step]
    is_small = all(math.prod(array_type(variable).shape) <= _SMALL for variable in equation.outvars)
    if not (is_small and operands_by_step and len(operands_by_step) == len(operands)):
        return

    @functools.cache
    def evaluate() -> list[jax.Array]:
        return jax.vmap(lambda *inputs: _jax_versions.bind(equation, inputs))(
            *(f() for f in operands_by_step)
        )

    for number, result in enumerate(results):
        result.by_step = functools.partial(lambda number: evaluate()[number], number)
