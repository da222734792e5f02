"""Takes the arrays out of flax NNX objects, and puts back those that a call changed."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import jax

Flat = dict[tuple[object, ...], Any]  # By the path of each variable.


def _nnx() -> Any:
    """Returns flax.nnx if it has been imported, as it has by whoever holds an NNX object."""
    return sys.modules.get("flax.nnx")


def is_nnx(value: object) -> bool:
    """Returns whether the value is an NNX module or variable."""
    nnx = _nnx()
    return nnx is not None and (isinstance(value, nnx.Variable) or nnx.graph.is_graph_node(value))


class NnxObjects:
    """Splits several NNX objects together, so that the variables they share stay shared.

    Attributes:
        weights: Each object's state, without its statistics and random streams.
    """

    def __init__(self, objects: Sequence[object]) -> None:
        self._nnx = nnx = _nnx()
        self._objects = list(objects)
        self._graph, self._running, rest = nnx.split(
            self._objects, (nnx.BatchStat, nnx.RngState), ...
        )
        self.weights = [rest.raw_mapping.get(index, {}) for index in range(len(objects))]

    def copies(self, weights: Sequence[object]) -> list[object]:
        """Returns objects with these weights, whose variables the present trace may change."""
        states = (self._running, dict(enumerate(weights)))
        return self._nnx.merge(self._graph, *jax.tree.map(lambda x: x, states))

    def values(self, copies: list[object]) -> Flat:
        """Returns the arrays of each variable of the copies."""
        return {path: jax.tree.leaves(x) for path, x in self._flat(copies).items()}

    def changes(self, copies: list[object], before: Flat) -> Flat:
        """Returns the variables that are new or changed since `values` gave `before`."""
        changed = {
            path: x
            for path, x in self._flat(copies).items()
            if path not in before or [*map(id, before[path])] != [*map(id, jax.tree.leaves(x))]
        }
        expected = self.copies(self.weights)
        with contextlib.suppress(ValueError):  # The state of a new layer has no place to go.
            self._update(expected, changed)
        if self._nnx.graphdef(expected) != self._nnx.graphdef(copies):
            raise TypeError(
                "autocast carries an NNX module's variables, but this function also changes its "
                "layers or plain attributes, as train() and eval() do. Do that before the call."
            )
        return changed

    def update(self, changed: Flat) -> None:
        """Writes the changed variables into the caller's own objects."""
        self._update(self._objects, changed)

    def _update(self, objects: list[object], changed: Flat) -> None:
        nnx, changed = self._nnx, dict(changed)
        # flax 0.10's `update` makes no new variable, and would let a tracer escape into an old one.
        if old_style := [path for path, x in changed.items() if hasattr(x, "to_variable")]:
            present = dict(nnx.iter_graph(objects))
            for path in old_style:
                changed[path] = changed[path].to_variable()
                if path in present:
                    present[path].copy_from(changed.pop(path))
        for index, state in nnx.from_flat_state(changed).items():
            nnx.update(objects[index], state)

    def _flat(self, objects: list[object]) -> Flat:
        return dict(self._nnx.to_flat_state(self._nnx.state(objects)))
