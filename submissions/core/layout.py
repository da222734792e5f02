"""Placement: where each array of a trial lives, and how the devices share matrix work."""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from ..optim.paths import named_leaves
from ..optim.role import Role, Shape
from ..optim.spread import Spread
from ..optim.trees import PyTree, Scalar
from ..sharding.jax_versions import trace_state
from ..sharding.mesh import BATCH_AXIS, make_mesh, split, split_stack
from .workload import Params

T = TypeVar("T")
Path: TypeAlias = jax.tree_util.KeyPath
Shardings: TypeAlias = PyTree  # A `NamedSharding` for each leaf of some tree.

# What a step does with an optimizer's periodic work, such as a new basis. It can branch on the
# device; branch, and also announce for how many steps nothing is due; or leave the work out.
PeriodicWork: TypeAlias = Literal["branch", "announce", "omit"]
# A leaf with less than this share of the weights is not worth the kernels that splitting it adds.
_SMALLEST_SPLIT = 1e-4


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shardings that follow from the key `sharding` and from the workload's own choice.

    A weight that the workload split itself stays as it is in every mode, and its state follows it.
    """

    mode: str
    mesh: Mesh | AbstractMesh
    is_on_cpu: bool
    structure: jax.tree_util.PyTreeDef  # Of the parameters.
    shapes: tuple[tuple[Path, Shape], ...]
    dtypes: tuple[jnp.dtype, ...]
    split_by_workload: tuple[tuple[Path, NamedSharding], ...]

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def batch(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(BATCH_AXIS))

    def in_mode(self, mode: str) -> "Layout":
        return dataclasses.replace(self, mode=mode if self.mesh.size > 1 else "replicated")

    @property
    def replicates_all(self) -> bool:
        return self.mode == "replicated" and not self.split_by_workload

    @property
    def abstract_params(self) -> Params:
        leaves = map(jax.ShapeDtypeStruct, (shape for _, shape in self.shapes), self.dtypes)
        return jax.tree.unflatten(self.structure, leaves)

    @functools.cached_property
    def paths(self) -> list[str]:
        """The parameters' names, as the logs and the key `roles` have them."""
        return [leaf.path for leaf in named_leaves(self.abstract_params)]

    def for_evaluation(self) -> Shardings:
        """The weights as the workload made them, which is what its evaluation expects."""
        return self._weights(splits=False)

    def for_training(self) -> Shardings:
        return self._weights(splits=self.mode == "full")

    def for_state(self, state: PyTree) -> Shardings:
        """A leaf whose path and shape end as a weight's do is split as that weight would be."""
        shapes, splits = dict(self.shapes), self.mode != "replicated"

        def place(path: Path, leaf: jax.Array) -> NamedSharding:
            mirrored = next((path[i:] for i in range(len(path)) if path[i:] in shapes), None)
            if mirrored and leaf.shape[leaf.ndim - len(shapes[mirrored]) :] == shapes[mirrored]:
                spec = self._weight(mirrored, shapes[mirrored], splits).spec
                copies = [None] * (leaf.ndim - len(shapes[mirrored]))  # As in a window average.
                return NamedSharding(self.mesh, PartitionSpec(*copies, *spec))
            if splits:
                return (
                    split_stack(leaf.shape, self.mesh)
                    if leaf.ndim == 3
                    else self._split(leaf.shape)
                )
            alike = (own for at, own in self.split_by_workload if shapes[at] == leaf.shape)
            return next(alike, self.replicated)

        return jax.tree.map_with_path(place, state)

    def constrain(self, params: T) -> T:
        """Inside a step, lays new weights out as the training weights are."""
        if self.replicates_all:
            return params
        return jax.lax.with_sharding_constraint(params, self.for_training())

    def constrain_for_update(self, tree: T, roles: Sequence[Role]) -> T:
        """Inside a step, lays a gradient or the weights out as in training, except for tables.

        Matrices stay whole because an optimizer may stack them. A table is only ever updated entry
        by entry, so each device needs just the rows that it has the state for.
        """
        if self.replicates_all:
            return tree
        places = (
            self._weight(path, shape, self.mode == "full" or self._splits_as_table(role))
            for (path, shape), role in zip(self.shapes, roles, strict=True)
        )
        return jax.lax.with_sharding_constraint(tree, jax.tree.unflatten(self.structure, places))

    def _splits_as_table(self, role: Role) -> bool:
        return self.mode != "replicated" and role.kind == "embedding"

    def gather(self, params: T) -> T:
        """Inside a step, makes the weights whole for a pass over the batch, or its gradient.

        With split weights, the compiler would move the far larger activations. For a split
        gradient of a tied table, it would keep the logits alive until the end of the pass.
        """
        if self.replicates_all:
            return params
        return jax.lax.with_sharding_constraint(params, self.for_evaluation())

    def parted(self, params: T) -> T:
        """Inside a step, splits the weights or a gradient as the state is. That moves no data."""
        if self.mode == "replicated":
            return params
        return jax.lax.with_sharding_constraint(params, self._weights(splits=True))

    def _weights(self, splits: bool) -> Shardings:
        leaves = (self._weight(path, shape, splits) for path, shape in self.shapes)
        return jax.tree.unflatten(self.structure, leaves)

    def _weight(self, path: Path, shape: Shape, splits: bool) -> NamedSharding:
        own = dict(self.split_by_workload).get(path)
        return own or (self._split(shape) if splits else self.replicated)

    def _split(self, shape: Shape) -> NamedSharding:
        is_tiny = math.prod(shape) < _SMALLEST_SPLIT * self._weight_count
        return self.replicated if is_tiny else split(shape, self.mesh)

    @functools.cached_property
    def _weight_count(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)


def layout_of(mode: str, params: Params, accelerators: Mesh | AbstractMesh | None = None) -> Layout:
    """`params` are the workload's initial ones, or their shapes.

    With `accelerators`, the layout is for those and not for the devices at hand. A step can then
    be traced, and perhaps compiled, but not run.
    """
    leaves, structure = jax.tree.flatten_with_path(params)
    placed = ((path, getattr(leaf, "sharding", None)) for path, leaf in leaves)
    own = [(p, s) for p, s in placed if isinstance(s, NamedSharding) and not s.is_fully_replicated]
    mesh = accelerators or (own[0][1].mesh if own else make_mesh())
    if BATCH_AXIS not in mesh.axis_names or set(mesh.axis_types) != {AxisType.Auto}:
        raise ValueError(
            f"The workload splits its weights over {mesh}, but the step needs automatic axes, one "
            f"of them named {BATCH_AXIS!r}. Make the mesh with `sharding.make_mesh`."
        )
    return Layout(
        mode="replicated",
        mesh=mesh,
        is_on_cpu=accelerators is None and jax.default_backend() == "cpu",
        structure=structure,
        shapes=tuple((path, tuple(leaf.shape)) for path, leaf in leaves),
        dtypes=tuple(jnp.result_type(leaf) for _, leaf in leaves),
        split_by_workload=tuple(own),
    ).in_mode(mode)


def moved(tree: T, places: Shardings) -> T:
    """Lays arrays out anew, and frees the old ones at once, although the runner still has them."""

    def move(leaf: jax.Array, place: NamedSharding) -> jax.Array:
        if not isinstance(leaf, jax.Array) or leaf.sharding.is_equivalent_to(place, leaf.ndim):
            return jax.device_put(leaf, place)
        new = jax.device_put(leaf, place, may_alias=False)
        leaf.delete()
        return new

    return jax.tree.map(move, tree, places)


class StepSpread(Spread):
    """The `Spread` of one trace of the step. It deals out work only if the state is split."""

    def __init__(self, layout: Layout, periodic_work: PeriodicWork) -> None:
        self._layout, self._periodic_work = layout, periodic_work
        self._shares = layout.mode != "replicated"
        self._promises: list[jax.Array] = []
        self._trace = trace_state()

    def room_for(self, count: int) -> int:
        return count + -count % self._layout.mesh.size if self._shares else count

    def __call__(self, matrices: jax.Array) -> jax.Array:
        if not self._shares:
            return matrices
        dealt = split_stack(matrices.shape, self._layout.mesh)
        return jax.lax.with_sharding_constraint(matrices, dealt)

    def gather(self, tree: T) -> T:
        if not self._shares:
            return tree
        return jax.lax.with_sharding_constraint(tree, self._layout.replicated)

    def parted(self, like_params: T) -> T:
        return self._layout.parted(like_params)

    def map(self, decompose: Callable[..., PyTree], stacks: PyTree, *more: PyTree) -> PyTree:
        """A decomposition can't be split, so devices that share a matrix would each repeat it.

        Stacks that don't divide among the devices are therefore pooled by their matrices' size,
        and filled up with identities until they do.
        """
        if not self._shares:
            return super().map(decompose, stacks, *more)
        mesh, (leaves, structure) = self._layout.mesh, jax.tree.flatten(stacks)
        pools = collections.defaultdict(list)
        for index, stack in enumerate(leaves):
            pools[stack.shape[1:] if len(stack) % mesh.size else index].append(index)

        dealt, results = PartitionSpec(mesh.axis_names), {}
        on_own = jax.shard_map(
            decompose, mesh=mesh, in_specs=dealt, out_specs=dealt, check_vma=False
        )
        for members in pools.values():
            operands = ([jax.tree.leaves(tree)[i] for i in members] for tree in (stacks, *more))
            pooled, start = on_own(*map(self._pool, operands)), 0
            if len(leaves[members[0]]) % mesh.size:
                pooled = self.gather(pooled)
            for index in members:
                own = operator.itemgetter(slice(start, start := start + len(leaves[index])))
                results[index] = jax.tree.map(own, pooled)
        return jax.tree.unflatten(structure, [results[index] for index in range(len(leaves))])

    def _pool(self, stacks: list[jax.Array]) -> jax.Array:
        devices, (count, size, _) = self._layout.mesh.size, stacks[0].shape
        if count % devices == 0:
            return self(*stacks)
        missing = -sum(map(len, stacks)) % devices
        filler = jnp.broadcast_to(jnp.eye(size, dtype=stacks[0].dtype), (missing, size, size))
        return self(self.gather(jnp.concatenate([*self.gather(stacks), filler])))

    def when(self, due: jax.Array, work: Callable[[T], T], operand: T, idle_steps: Scalar) -> T:
        # Inside an optimizer's own branch or loop, the work can't be announced, so it stays.
        mode = self._periodic_work if trace_state() == self._trace else "branch"
        if mode == "omit":
            return operand
        if mode == "announce":
            # An update that was due may yet be discarded, and then the next one is due as well.
            self._promises.append(jnp.where(due, 0, jnp.asarray(idle_steps, jnp.float32)))
        return super().when(due, work, operand, idle_steps)

    def idle_steps(self) -> jax.Array | None:
        """Returns how many of the next steps may omit their periodic work, if any was announced."""
        return functools.reduce(jnp.minimum, self._promises) if self._promises else None
