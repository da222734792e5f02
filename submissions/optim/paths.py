"""Names a tree's leaves alike, whether it comes from linen, NNX, Equinox or plain containers."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from .trees import PyTree

T = TypeVar("T")
Names = tuple[str, ...]
Flat: TypeAlias = dict[str, jax.Array]  # A tree's weights, each by its path after a slash.


class Leaf(NamedTuple):
    """A leaf of a tree, with the names on its path."""

    names: Names
    value: Any
    owner: object  # The container or the module that holds it.
    box: Any = None  # The flax box around it, if there is one.

    @property
    def path(self) -> str:
        """The names, joined by slashes."""
        return "/".join(self.names)

    @property
    def axis_names(self) -> tuple[object, ...]:
        """What flax's metadata calls each axis. Linen and the releases of NNX differ on the key."""
        metadata = getattr(self.box, "get_metadata", lambda: getattr(self.box, "__dict__", {}))()
        found = (metadata.get(k) for k in ("names", "out_sharding", "sharding_names", "sharding"))
        sequences = (tuple(x) for x in found if isinstance(x, (tuple, list, jax.P)))
        return next((names for names in sequences if len(names) == len(self.value.shape)), ())


def named_leaves(tree: PyTree, is_leaf: Callable[[object], bool] | None = None) -> list[Leaf]:
    """Returns the leaves in their order. A flax box, such as `nnx.Param`, adds no name."""

    def walk(node: object, names: Names, owner: object, box: object = None) -> Iterator[Leaf]:
        if jax.tree_util.all_leaves([node]) or (is_leaf and is_leaf(node)):
            yield Leaf(names, node, owner, box)
            return
        for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
            if is_box(node):
                yield from walk(child, names, owner, node)
            else:
                yield from walk(child, (*names, jax.tree_util.keystr(path, simple=True)), node)

    return list(walk(tree, (), None))


def is_weight(leaf: Any) -> bool:
    """Returns whether the leaf is a float or complex array. An Equinox model has others too."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def by_path(tree: PyTree) -> Flat:
    """Returns the weights in a flat dict, with keys such as "/block/kernel"."""
    weights: Flat = {}
    for leaf in named_leaves(tree):
        if f"/{leaf.path}" in weights:
            raise ValueError(f"Two parameters have the path {leaf.path}. Rename one of them.")
        if is_weight(leaf.value):
            weights[f"/{leaf.path}"] = leaf.value
    return weights


def with_values(tree: T, values: Mapping[str, Any], other: Callable[[Any], Any] | None = None) -> T:
    """Undoes `by_path`. A leaf without a value stays, or `other(leaf)` replaces it and its box."""
    paths = (f"/{leaf.path}" for leaf in named_leaves(tree))

    def replaced(node: object) -> object:
        leaves, structure = jax.tree.flatten(node)
        pairs = [(next(paths), leaf) for leaf in leaves]
        if other and len(pairs) == 1 and pairs[0][0] not in values:
            return other(leaves[0])
        new = (values[path] if path in values else other(x) if other else x for path, x in pairs)
        return jax.tree.unflatten(structure, new)

    return jax.tree.map(replaced, tree, is_leaf=is_box)


def classes_from(library: str, value: object) -> set[str]:
    """Returns the names of the value's classes that a library defines, without importing it."""
    return {c.__name__ for c in type(value).__mro__ if c.__module__.startswith(f"{library}.")}


def is_box(node: object) -> bool:
    """Returns whether the node is a flax wrapper around one array, such as `nnx.Param`."""
    return bool(classes_from("flax", node) & {"Variable", "VariableState", "AxisMetadata"})
