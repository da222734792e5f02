"""Finds a model's output layers in the trace of its forward pass.

A layer is a matmul or a convolution of weights with something else. An output layer is one whose
result reaches the model's outputs, and reaches them through no other layer.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from ... import _jax_versions
from ...optim.paths import named_leaves
from ..settings import S, resolve_settings
from ..workload import Batch, Hyperparameters, ModelState, Objective, Params, Workload, objective_of
from .roles import overrides_for, traced_heads

_PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


class _Sources(NamedTuple):
    """What an array was computed from. A set of parameters is an integer with a bit for each.

    Attributes:
        batch: Whether it depends on the batch.
        direct: The parameters that reach it through no layer, as a bias or a reshaped kernel does.
        last: The weights of the layers whose results reach it through no further layer.
        earlier: The parameters that reach it through the input of a layer.
    """

    batch: bool = False
    direct: int = 0
    last: int = 0
    earlier: int = 0


def first_settings(
    cls: type[S],
    hyperparameters: Hyperparameters,
    workload: Workload,
    params: Params,
    model_state: ModelState,
    batch: Batch,
) -> S:
    """Returns the settings with which a trial that uses roles takes its first step."""
    settings = resolve_settings(cls, hyperparameters, workload, params)
    return with_output_layers(settings, workload, params, model_state, batch)


def with_output_layers(
    settings: S, workload: Workload, params: Params, model_state: ModelState, batch: Batch
) -> S:
    """Adds the roles of the output layers to the settings. Shapes can stand in for the arrays."""
    forward = trace_of(objective_of(workload, settings), params, batch, model_state)
    if (heads := output_layers(forward, params, batch)) is None:
        return settings
    overrides = settings.roles or ()
    overrides += overrides_for(traced_heads(heads), workload, params, overrides)
    return dataclasses.replace(settings, roles=overrides or settings.roles)


def trace_of(
    objective: Objective, params: Params, batch: Batch, model_state: ModelState
) -> _jax_versions.Jaxpr:
    """Traces the model, whose outputs here leave out its new state. Shapes can stand in."""
    trace = jax.make_jaxpr(lambda *arguments: objective.forward(*arguments)[0])
    return trace(params, batch, model_state, jax.random.PRNGKey(0))


def output_layers(forward: _jax_versions.Jaxpr, params: Params, batch: Batch) -> set[str] | None:
    """Returns the paths of the output layers' weights, or `None` if `trace_of` shows no layer."""
    leaves = named_leaves(params)
    inputs = [_Sources(direct=1 << index) for index in range(len(leaves))]
    inputs += [_Sources(batch=True)] * len(jax.tree.leaves(batch))
    inputs += [_Sources()] * (len(_jax_versions.open_jaxpr(forward)[0].invars) - len(inputs))
    outputs = _union(_propagate(forward, inputs))

    last = {index: leaf for index, leaf in enumerate(leaves) if outputs.last >> index & 1}
    if not last:
        return None
    # A layer that feeds the outputs and a later layer too, as a residual block's does, is hidden.
    # One matrix that is last by itself is the output layer even so: a decoder reads its own output.
    is_alone = [len(np.shape(leaf.value)) for leaf in last.values()] == [2]
    return {leaf.path for i, leaf in last.items() if is_alone or not outputs.earlier >> i & 1}


def _union(sources: Iterable[_Sources]) -> _Sources:
    return functools.reduce(lambda a, b: _Sources(*map(operator.or_, a, b)), sources, _Sources())


def _propagate(closed: _jax_versions.Jaxpr, inputs: Sequence[_Sources]) -> list[_Sources]:
    """Returns the sources of a jaxpr's outputs, given those of its inputs."""
    jaxpr = _jax_versions.open_jaxpr(closed)[0]
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[_jax_versions.Atom]) -> list[_Sources]:
        return [known.get(x, _Sources()) if isinstance(x, core.Var) else _Sources() for x in atoms]

    for equation in jaxpr.eqns:
        results = _results(equation, read(equation.invars))
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _results(equation: core.JaxprEqn, inputs: list[_Sources]) -> list[_Sources]:
    name, params = equation.primitive.name, equation.params
    bodies = _jax_versions.inner_jaxprs(equation)
    if name in _PRODUCTS:
        return [_product(inputs[0], inputs[1])]
    if name == "scan":
        start, count = _jax_versions.scan_counts(equation)
        return _loop(bodies[0], inputs, start, count)
    if name == "while":
        for_body = inputs[params["cond_nconsts"] :]
        return _loop(params["body_jaxpr"], for_body, params["body_nconsts"], len(equation.outvars))
    if name == "cond":
        branches = (_propagate(branch, inputs[1:]) for branch in bodies)
        return [_union(alternatives) for alternatives in zip(*branches, strict=True)]
    if len(bodies) == 1:  # A call, such as `jit`, `checkpoint` or a function with a custom rule.
        body = _jax_versions.open_jaxpr(bodies[0])[0]
        if (len(body.invars), len(body.outvars)) == (len(inputs), len(equation.outvars)):
            return _propagate(bodies[0], inputs)
    return [_union(inputs)] * len(equation.outvars)


def _loop(
    body: _jax_versions.Jaxpr, inputs: list[_Sources], start: int, count: int
) -> list[_Sources]:
    """Repeats the body until its carry, which is `count` inputs from `start` on, gains nothing."""
    carry = inputs[start : start + count]
    while True:
        outputs = _propagate(body, inputs[:start] + carry + inputs[start + count :])
        grown = [_union(pair) for pair in zip(carry, outputs, strict=False)]
        if grown == carry:
            return outputs
        carry = grown


def _product(left: _Sources, right: _Sources) -> _Sources:
    """Returns a product's sources. Operands of equal rank, as in attention, make no layer."""
    if _weight_rank(left) == _weight_rank(right):
        return _union((left, right))
    operand, weights = sorted((left, right), key=_weight_rank)
    earlier = operand.direct | operand.last | operand.earlier
    return _Sources(left.batch or right.batch, last=weights.direct, earlier=earlier)


def _weight_rank(x: _Sources) -> int:
    """Ranks an operand of a product. The one of higher rank is the layer's weights.

    From the top: parameters alone; parameters and a product of them, as under spectral
    normalisation; parameters that the batch selects, as an expert's are; and activations.
    """
    if not x.direct or (x.batch and x.last):
        return 0
    return 1 if x.batch else 2 if x.last else 3
