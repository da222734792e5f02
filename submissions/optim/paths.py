"""Names a tree's leaves alike, whether it comes from linen, NNX, Equinox or plain containers."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from .trees import PyTree

Names = tuple[str, ...]


class Leaf(NamedTuple):
    names: Names
    value: Any
    owner: object  # The container or the module that holds it.

    @property
    def path(self) -> str:
        return "/".join(self.names)


def named_leaves(tree: PyTree, is_leaf: Callable[[object], bool] | None = None) -> list[Leaf]:
    """Returns the leaves in their order. A flax box, such as `nnx.Param`, adds no name."""

    def walk(node: object, names: Names, owner: object) -> Iterator[Leaf]:
        if jax.tree_util.all_leaves([node]) or (is_leaf and is_leaf(node)):
            yield Leaf(names, node, owner)
            return
        for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
            if _is_box(node):
                yield from walk(child, names, owner)
            else:
                yield from walk(child, (*names, jax.tree_util.keystr(path, simple=True)), node)

    return list(walk(tree, (), None))


def classes_from(library: str, value: object) -> set[str]:
    """Returns the names of the value's classes that a library defines, without importing it."""
    return {c.__name__ for c in type(value).__mro__ if c.__module__.startswith(f"{library}.")}


def _is_box(node: object) -> bool:
    return bool(classes_from("flax", node) & {"Variable", "VariableState", "AxisMetadata"})
