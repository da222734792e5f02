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
from .ledger import Course, Ledger, Value, value_like
from .stand_in import GRADIENT

_VIEWS = {"reshape", "squeeze", "transpose", "copy", "copy_p", "name", "pvary", "stop_gradient"}
_PARTS = {"slice", "dynamic_slice", "gather", "split", "unstack"}
_REDUCTIONS = ("reduce", "arg", "cum")
_UNFUSED = ("concatenate", "stack", "sort", "top_k", "scatter", "dynamic_update_slice", "fft")
_ONE_AT_A_TIME = {"qr", "eigh", "svd", "eig", "schur", "geqrf", "householder_product", "hessenberg"}
_BATCHED_SOLVERS = {
    "cholesky": 1 / 3,
    "lu": 2 / 3,
    "triangular_solve": 1,
}  # FLOPs over size × side.
_COLLECTIVES = ("psum", "pmax", "pmin", "ppermute", "all_", "reduce_scatter")
_SMALL = 64  # Arrays of up to so many entries have their values computed for each simulated step.
_ASSUMED_TURNS = 10  # Of a `while_loop`, whose length a trace does not show.


class Walk:
    """Interprets one jaxpr for many consecutive steps at once, and counts their mean cost.

    It computes the small values, such as step counts, to learn how often each branch is taken.

    Attributes:
        waits: For each step, whether the host waits for the device in it.
        due: For each step, whether it takes a branch that does work.
    """

    def __init__(self, runs: np.ndarray) -> None:
        """Starts a count, where `runs` says for each step whether it runs this program at all."""
        self.ledger = Ledger(weight=float(runs.mean()))
        self.waits, self.due = np.zeros_like(runs), np.zeros_like(runs)
        self._reached = runs  # The steps that come to the current operation.

    def jaxpr(self, closed: _jax_versions.Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        """Counts the cost of a closed jaxpr, and returns its outputs."""
        return self.open(*_jax_versions.open_jaxpr(closed), inputs)

    def open(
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

    def constant_course(self, array: jax.typing.ArrayLike) -> Course:
        """Returns the `ValueByStep` of an array that is the same at every step."""
        return lambda: jnp.broadcast_to(array, (len(self.waits), *np.shape(array)))

    def _constant(self, atom: _jax_versions.Atom, array: jax.Array) -> Value:
        value = value_like(array_type(atom))
        if math.prod(array_type(atom).shape) <= _SMALL and isinstance(
            array_type(atom).dtype, np.dtype
        ):
            value.course = self.constant_course(np.asarray(array, array_type(atom).dtype))
        return value

    def _equation(self, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
        name, ledger = equation.primitive.name, self.ledger
        results = [_result(array_type(variable), operands) for variable in equation.outvars]
        if name == "name" and equation.params["name"] == GRADIENT:
            return [ledger.store(value_like(array_type(equation.outvars[0])), 0, is_scratch=False)]
        if name == "sharding_constraint":
            return [
                self.moved(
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
            ledger.transfer(ledger.library_call(results, operands) / 2, results[0].stage)
        elif "callback" in name or name == "debug_print":
            self._wait()
        elif name.startswith(_REDUCTIONS + _UNFUSED):
            if name.startswith(_REDUCTIONS) and results[0].size < operands[0].size:
                results = [value_like(array_type(variable)) for variable in equation.outvars]
            results = [ledger.fused(result, operands) for result in results]
        else:
            _defer(name, results, operands)
        _follow(equation, results, operands)
        return results

    def moved(self, value: Value, array: jax.core.ShapedArray, place: jax.NamedSharding) -> Value:
        """Returns a value under a new sharding, and counts the transfer that this takes.

        Slicing what a device already holds is free.
        """
        moved = value_like(array, place)
        is_same = value.ways == moved.ways and value.split_axes in (None, moved.split_axes)
        if is_same or value.ways == 1:
            return dataclasses.replace(
                moved, reads=value.reads, is_stored=value.is_stored and is_same, course=value.course
            )
        traffic = self.ledger.library_call([moved], [value])
        self.ledger.add(traffic_bytes=traffic)  # It overlaps the transfer, which is slower.
        self.ledger.transfer(moved.size / moved.ways * (1 - 1 / value.ways), moved.stage)
        return moved

    def _matmul(self, equation: core.JaxprEqn, operands: list[Value], result: Value) -> None:
        left, shape = array_type(equation.invars[0]), array_type(equation.outvars[0]).shape
        terms = math.prod(left.shape[axis] for axis in equation.params["dimension_numbers"][0][0])
        flops = 2 * terms * math.prod(shape) / result.ways
        is_exact = "HIGHEST" in str(equation.params["precision"])
        precision = "half" if left.dtype.itemsize <= 2 else "exact" if is_exact else "tf32"
        traffic = self.ledger.library_call([result], operands)
        if min(operand.within for operand in operands) > 1:
            # XLA gathers one operand, or sums partial results. Gathering both costs about as much.
            for operand in operands:
                self._gather_matrices(operand)
        seconds = a100.matmul_seconds(flops, precision, traffic) + a100.KERNEL_SECONDS
        self.ledger.add(flops=flops, traffic_bytes=traffic, seconds=seconds)

    def _decomposition(
        self, equation: core.JaxprEqn, operands: list[Value], results: list[Value]
    ) -> None:
        """Counts a matrix decomposition. Devices that split a matrix each repeat all of it."""
        name, stack = equation.primitive.name, operands[0]
        *batch, rows, columns = array_type(equation.invars[-1]).shape
        count, side = (
            math.prod(batch) * stack.within / stack.ways,
            array_type(equation.invars[0]).shape[-1],
        )
        self.ledger.add(traffic_bytes=self.ledger.library_call(results, operands))
        self._gather_matrices(stack)
        if name in _BATCHED_SOLVERS:
            flops = _BATCHED_SOLVERS[name] * count * rows * columns * side
            self.ledger.add(flops=flops, seconds=a100.batched_solver_seconds(flops, side))
        else:
            seconds = count * a100.serial_seconds(name, math.sqrt(rows * columns))
            self.ledger.add(serial_kernels=count, seconds=seconds)

    def _gather_matrices(self, stack: Value) -> None:
        if stack.within > 1:
            self.ledger.transfer(stack.size / stack.ways * (stack.within - 1), stack.stage)

    def _cond(
        self, equation: core.JaxprEqn, operands: list[Value], results: list[Value]
    ) -> list[Value]:
        branches, (index, *inputs) = equation.params["branches"], operands
        if platforms := equation.params.get("branches_platforms"):
            chosen = next(i for i, names in enumerate(platforms) if not names or "cuda" in names)
            return self.jaxpr(branches[chosen], inputs)
        for value in inputs:
            self.ledger.stored(value)
        self._wait()
        for number, branch in enumerate(branches):
            # A branch that depends on the data counts as always taken.
            taken = self._reached & (np.asarray(index.course()) == number if index.course else True)
            before = self.ledger.totals.seconds
            with self._inside(taken, turns=1):
                found = [self.ledger.stored(value) for value in self.jaxpr(branch, inputs)]
            self.due |= taken & (self.ledger.totals.seconds > before)
        return [dataclasses.replace(value, course=None) for value in found]

    def _scan(
        self, equation: core.JaxprEqn, operands: list[Value], results: list[Value]
    ) -> list[Value]:
        return self._loop(equation.params["jaxpr"], equation.params["length"], operands, results)

    def _while(
        self, equation: core.JaxprEqn, operands: list[Value], results: list[Value]
    ) -> list[Value]:
        self._wait()
        inputs = operands[equation.params["cond_nconsts"] :]
        return self._loop(equation.params["body_jaxpr"], _ASSUMED_TURNS, inputs, results)

    def _loop(
        self, body: _jax_versions.Jaxpr, turns: int, operands: list[Value], results: list[Value]
    ) -> list[Value]:
        variables = _jax_versions.open_jaxpr(body)[0].invars
        inputs = [self._view(v, array_type(x)) for v, x in zip(operands, variables, strict=True)]
        with self._inside(self._reached, turns):
            found = [self.ledger.stored(value) for value in self.jaxpr(body, inputs)]
        self.ledger.touch(operands)
        pairs = zip(found, results, strict=True)
        return [dataclasses.replace(value, size=r.size, course=None) for value, r in pairs]

    def _shard_map(
        self, equation: core.JaxprEqn, operands: list[Value], results: list[Value]
    ) -> list[Value]:
        """Counts a `shard_map`. Its body has one device's shapes, so nothing in it is sharded."""
        body = _jax_versions.open_jaxpr(equation.params["jaxpr"])[0]
        inputs = [
            self.ledger.store(
                value_like(array_type(variable)), self.ledger.stored(value).stage, False
            )
            for value, variable in zip(operands, body.invars, strict=True)
        ]
        found = [self.ledger.stored(value) for value in self.jaxpr(body, inputs)]
        self.ledger.touch(operands + found)
        return [
            self.ledger.store(Value(whole.size, ways=round(whole.size / part.size)), part.stage)
            for part, whole in zip(found, results, strict=True)
        ]

    def _view(self, value: Value, array: jax.core.ShapedArray) -> Value:
        """Returns what a loop's body sees of an operand: all of it, or one slice."""
        size, whole = value_like(array).size, self.ledger.stored(value)
        reads = {(buffer, object()): min(size, read) for (buffer, _), read in whole.reads.items()}
        return dataclasses.replace(whole, size=size, reads=reads, course=None)

    def _wait(self) -> None:
        self.waits |= self._reached

    @contextlib.contextmanager
    def _inside(self, reached: np.ndarray, turns: int) -> Iterator[None]:
        """Enters a branch that only some steps reach, or a loop's body."""
        before = self._reached, self.ledger.weight
        self.ledger.weight *= turns * int(reached.sum()) / max(int(self._reached.sum()), 1)
        self._reached = reached
        yield
        self._reached, self.ledger.weight = before


def _result(array: jax.core.ShapedArray, operands: list[Value]) -> Value:
    """Returns the value of a result, sharded as its most finely sharded operand is."""
    result = value_like(array)
    if operands and array.shape:
        finest = max(operands, key=lambda operand: (operand.ways, operand.size))
        result.ways, result.within = finest.ways, finest.within
        result.split_axes = finest.split_axes if finest.size == result.size else None
    return result


def _defer(name: str, results: list[Value], operands: list[Value]) -> None:
    """Notes what elementwise work and changes of shape would read, and adds no kernel."""
    for result in results:
        result.reads = {key: size for operand in operands for key, size in operand.reads.items()}
        result.is_stored = name in _VIEWS and operands[0].is_stored
        if name in _PARTS:
            share, part = result.size / max(operands[0].size, 1), object()
            result.reads = {
                (buffer, (old, part)): size * share for (buffer, old), size in result.reads.items()
            }
        if name in ("reshape", "transpose"):
            result.split_axes = None


def _follow(equation: core.JaxprEqn, results: list[Value], operands: list[Value]) -> None:
    """Lets small results be computed for each step, if all of their operands can be."""
    courses = [operand.course for operand in operands if operand.course]
    is_small = all(math.prod(array_type(variable).shape) <= _SMALL for variable in equation.outvars)
    if not (is_small and courses and len(courses) == len(operands)):
        return

    @functools.cache
    def evaluate() -> list[jax.Array]:
        return jax.vmap(lambda *inputs: _jax_versions.bind(equation, inputs))(
            *(f() for f in courses)
        )

    for number, result in enumerate(results):
        result.course = functools.partial(lambda number: evaluate()[number], number)
