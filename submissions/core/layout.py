"""Where each array of a trial lives, by the key `sharding` and by the workload's own choice."""

import dataclasses
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ..optim.spread import UNSPREAD, Spread
from ..sharding.mesh import BATCH_AXIS, batch_sharded, make_mesh, replicated, split, split_stack
from .harness import Tree
from .spread import MeshSpread

Path = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """A weight that the workload split itself stays as it is in every mode; its state follows."""

    mode: str
    mesh: Mesh
    shapes: tuple[tuple[Path, tuple[int, ...]], ...]  # Of every weight.
    own: tuple[tuple[Path, NamedSharding], ...]

    @property
    def whole(self) -> NamedSharding:
        return replicated(self.mesh)

    @property
    def batch(self) -> NamedSharding:
        return batch_sharded(self.mesh)

    @property
    def is_whole(self) -> bool:
        """Whether every device has a whole copy of everything."""
        return self.mode == "replicated" and not self.own

    def for_evaluation(self, params: Tree) -> Tree:
        """As the workload made them, which is what its evaluation expects."""
        return self._weights(params, False)

    def for_training(self, params: Tree) -> Tree:
        return self._weights(params, self.mode == "full")

    def for_state(self, state: Tree) -> Tree:
        shapes, splits = dict(self.shapes), self.mode != "replicated"

        def place(path: Path, leaf: Any) -> NamedSharding:
            mirrored = next((path[i:] for i in range(len(path)) if path[i:] in shapes), None)
            if mirrored and leaf.shape[leaf.ndim - len(shapes[mirrored]) :] == shapes[mirrored]:
                spec = self._weight(mirrored, shapes[mirrored], splits).spec
                copies = [None] * (leaf.ndim - len(shapes[mirrored]))  # As in a window average.
                return NamedSharding(self.mesh, PartitionSpec(*copies, *spec))
            if splits:
                return (split_stack if leaf.ndim == 3 else split)(leaf.shape, self.mesh)
            return next((own for at, own in self.own if shapes[at] == leaf.shape), self.whole)

        return jax.tree.map_with_path(place, state)

    def share(self, like_params: Tree) -> Tree:
        """Inside a step: leaves each device the part of the weights that it has the state for."""
        if self.is_whole:
            return like_params
        parts = self._weights(like_params, self.mode != "replicated")
        return jax.lax.with_sharding_constraint(like_params, parts)

    def gather(self, params: Tree) -> Tree:
        """Inside a step: the weights for a pass over the batch.

        Left to itself, the compiler would keep them split and move the far larger activations.
        """
        if self.mode != "full":
            return params
        return jax.lax.with_sharding_constraint(params, self.for_evaluation(params))

    @property
    def spread(self) -> Spread:
        """Inside a step: deals stacks of matrices out to the devices, if the state is split."""
        return UNSPREAD if self.mode == "replicated" else MeshSpread(self.mesh)

    def _weights(self, params: Tree, splits: bool) -> Tree:
        return jax.tree.map_with_path(lambda at, x: self._weight(at, x.shape, splits), params)

    def _weight(self, path: Path, shape: tuple[int, ...], splits: bool) -> NamedSharding:
        return dict(self.own).get(path) or (split(shape, self.mesh) if splits else self.whole)


def layout_of(mode: str, params: Tree) -> Layout:
    """`params` are the workload's initial ones, or their shapes."""
    leaves = jax.tree.leaves_with_path(params)
    placed = ((path, getattr(leaf, "sharding", None)) for path, leaf in leaves)
    own = [(p, s) for p, s in placed if isinstance(s, NamedSharding) and not s.is_fully_replicated]
    mesh: Any = own[0][1].mesh if own else make_mesh()
    if BATCH_AXIS not in mesh.axis_names or set(mesh.axis_types) != {AxisType.Auto}:
        raise ValueError(
            f"The workload splits its weights over {mesh}, but the step needs automatic axes, one "
            f"of them named {BATCH_AXIS!r}. Make the mesh with `sharding.make_mesh`."
        )
    shapes = tuple((path, tuple(leaf.shape)) for path, leaf in leaves)
    return Layout(mode if mesh.size > 1 else "replicated", mesh, shapes, tuple(own))
