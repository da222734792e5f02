"""Names the parameter at which a skipped step first went wrong."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ... import _jax_versions
from ...optim.paths import named_leaves
from ..step import Metrics
from ..step_config import StepConfig

# The parameters that a value is made of. It is `None` if the value also depends on the batch.
_Origin = frozenset[int] | None


class FaultFinder:
    """A bad gradient spreads to all layers before its own, so the last bad one is the cause.

    `arguments` are the shapes of what `Objective.forward` takes.
    """

    def __init__(self, config: StepConfig, arguments: Any) -> None:
        self._config, self._arguments = config, arguments

    def path_of(self, metrics: Metrics) -> str | None:
        """Returns the path of the parameter whose gradient or update was not finite, if any."""
        squares = np.asarray(metrics.squared_grad_norms)
        is_bad = ~np.isfinite(squares)
        if not is_bad.any() and not np.isfinite(metrics.read()["grad_norm"]):
            is_bad = squares == squares.max()  # Only their sum overflowed.
        if not is_bad.any() and metrics.bad_updates is not None:
            is_bad = np.asarray(metrics.bad_updates)
        if not (found := np.flatnonzero(is_bad).tolist()):
            return None
        index = found[0] if len(found) == 1 else max(found, key=lambda i: self._places.get(i, -1))
        return named_leaves(self._config.layout.abstract_params)[index].path

    @functools.cached_property
    def _places(self) -> dict[int, int]:
        """Each parameter's place in the order in which the forward pass first uses them."""
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._arguments)
        jaxpr, places = jax.make_jaxpr(self._config.objective.forward)(*shapes), dict[int, int]()
        count, inputs = len(self._config.layout.shapes), len(jax.tree.leaves(shapes))
        _follow(jaxpr, [frozenset([i]) if i < count else None for i in range(inputs)], places)
        return places


def _follow(
    jaxpr: _jax_versions.Jaxpr, inputs: Sequence[_Origin], places: dict[int, int]
) -> list[_Origin]:
    """A parameter gets its place where it, or a cast or slice of it, first meets the batch."""
    body = _jax_versions.open_jaxpr(jaxpr)[0]
    origins = {id(variable): origin for variable, origin in zip(body.invars, inputs, strict=True)}
    for equation in body.eqns:
        operands = [origins.get(id(atom), frozenset()) for atom in equation.invars]
        inner = [_jax_versions.open_jaxpr(part)[0] for part in _jax_versions.inner_jaxprs(equation)]
        weights = frozenset[int]().union(*filter(None, operands))
        results: list[_Origin] = [None if None in operands else weights] * len(equation.outvars)
        if [(len(part.invars), len(part.outvars)) for part in inner] == [
            (len(operands), len(results))
        ]:
            results = _follow(inner[0], operands, places)
        elif None in operands:
            for index in sorted(weights):
                places.setdefault(index, len(places))
        origins.update(zip(map(id, equation.outvars), results, strict=True))
    return [origins.get(id(atom), frozenset()) for atom in body.outvars]
