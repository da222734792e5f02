"""The trial: names the parameter at which a skipped step first went wrong."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from ..precision import jaxprs
from .gradients import Objective
from .state import Carry, Metrics
from .step_config import StepConfig
from .workload import Batch

# The parameters that a value is made of. It is `None` if the value also depends on the batch.
_Origin = frozenset[int] | None


class FaultFinder:
    """A bad value spreads to all layers before its own, so the last in the model is the cause."""

    def __init__(self, config: StepConfig, carry: Carry, batch: Batch, rng: jax.Array) -> None:
        self._config = config
        self._shapes = jax.tree.map(jax.typeof, (carry.params, batch, carry.model_state, rng))

    def fault(self, metrics: Metrics) -> str | None:
        """Returns "gradient/PATH" or "update/PATH", or `None` if no parameter is at fault."""
        squares = np.asarray(metrics.grad_squares)
        where, bad = "gradient", ~np.isfinite(squares)
        if not bad.any() and not np.isfinite(metrics.read()["grad_norm"]):
            bad = squares == squares.max()  # Only their sum overflowed.
        if not bad.any() and metrics.bad_updates is not None:
            where, bad = "update", np.asarray(metrics.bad_updates)
        if not (found := np.flatnonzero(bad).tolist()):
            return None
        index = found[0] if len(found) == 1 else max(found, key=lambda i: self._places.get(i, -1))
        return f"{where}/{self._config.layout.paths[index]}"

    @functools.cached_property
    def _places(self) -> dict[int, int]:
        """Each parameter's place in the order in which the forward pass first uses them."""
        objective = Objective(self._config.workload, self._config.settings)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._shapes)
        jaxpr, places = jax.make_jaxpr(objective.forward)(*shapes), dict[int, int]()
        count, inputs = len(self._config.roles), len(jax.tree.leaves(shapes))
        _follow(jaxpr, [frozenset([i]) if i < count else None for i in range(inputs)], places)
        return places


def _follow(
    jaxpr: jaxprs.Jaxpr, inputs: Sequence[_Origin], places: dict[int, int]
) -> list[_Origin]:
    """A parameter gets its place where it, or a cast or slice of it, first meets the batch."""
    body = jaxprs.open_jaxpr(jaxpr)[0]
    origins = {id(variable): origin for variable, origin in zip(body.invars, inputs, strict=True)}
    for equation in body.eqns:
        operands = [origins.get(id(atom), frozenset()) for atom in equation.invars]
        inner = [jaxprs.open_jaxpr(part)[0] for part in jaxprs.inner_jaxprs(equation)]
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
