"""Runs a whole optimizer on the mesh that the weights are on, of whatever kind it is."""

import traceback
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from .role import Shape
from .trees import Flat, PyTree

T = TypeVar("T")


def _sharding_of(leaf: jax.Array) -> Any:
    """A tracer shows its mesh, but its split only along explicit axes."""
    is_traced = isinstance(leaf, jax.core.Tracer)
    return getattr(jax.typeof(leaf) if is_traced else leaf, "sharding", None)


def _meshes(weights: Flat) -> dict[str, NamedSharding]:
    found = {path: _sharding_of(leaf) for path, leaf in weights.items()}
    return {p: s for p, s in found.items() if isinstance(s, NamedSharding) and not s.mesh.empty}


def _stack_spec(shape: Shape, axes: Iterable[tuple[Hashable, int]]) -> PartitionSpec:
    """Gives each axis of the mesh to the first side that it divides. Whole matrices are best."""
    left, names = list(shape), [list[Hashable]() for _ in shape]
    for name, size in axes:
        if (side := next((n for n, own in enumerate(left) if own % size == 0), None)) is not None:
            left[side] //= size
            names[side].append(name)
    return PartitionSpec(*(tuple(own) or None for own in names))


def initialized(
    init: Callable[..., dict[str, Flat]], numbers: Flat, weights: Flat
) -> dict[str, Flat]:
    """Makes each device's share of the state where it belongs.

    What has a weight's path is split as that weight is. The stacks under "shared" are dealt out
    along every axis of the mesh that splits a weight.
    """
    own = _meshes(weights)
    mesh = next((sharding.mesh for sharding in own.values()), None)
    if mesh is None or mesh.manual_axes:
        return jax.jit(init)(numbers, weights)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in weights.values())
    used = {name for s in own.values() for name in jax.tree.leaves(tuple(s.spec))}
    used |= set(mesh.auto_axes if is_traced else ())
    axes = [(name, size) for name, size in mesh.shape.items() if name in used]

    def place(group: str, path: str, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        if group == "shared":
            return NamedSharding(mesh, _stack_spec(leaf.shape, axes))
        return own.get(path, NamedSharding(mesh, PartitionSpec()))

    shapes = jax.eval_shape(init, *_shapes_of((numbers, weights)))
    places = {g: {p: place(g, p, x) for p, x in group.items()} for g, group in shapes.items()}
    if not is_traced:
        return jax.jit(with_types(init, places, weights), out_shardings=places)(numbers, weights)
    if mesh.explicit_axes:
        return with_types(init, places, weights)(numbers, weights)
    state = init(numbers, weights)
    shared = lax.with_sharding_constraint(state.pop("shared"), places["shared"])
    mirrors = {g: {p: beside(x, weights[p]) for p, x in own.items()} for g, own in state.items()}
    return mirrors | {"shared": shared}


def beside(leaf: jax.Array, other: jax.Array) -> jax.Array:
    """Returns the same numbers, which the compiler splits as `other` on automatic axes."""
    return jnp.where(True, leaf, other.astype(leaf.dtype))


def _shapes_of(tree: T) -> T:
    """They say nothing of any mesh."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.result_type(x)), tree)


def with_types(function: Callable[..., T], like: PyTree, weights: Flat) -> Callable[..., T]:
    """On explicit axes, the compiler lays the work out, and the results are split as `like` is."""
    mesh = next((sharding.mesh for sharding in _meshes(weights).values()), None)
    if mesh is None or not mesh.explicit_axes:
        return function

    def spec_of(leaf: jax.Array | NamedSharding) -> PartitionSpec:
        spec = (leaf if isinstance(leaf, NamedSharding) else jax.typeof(leaf).sharding).spec
        entries = (jax.tree.leaves(entry) for entry in spec)
        return PartitionSpec(*(tuple(n for n in e if n in axes) or None for e in entries))

    def typed(*args: PyTree) -> T:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            specs = jax.tree.map(spec_of, like)
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=specs)(*args)

    axes = mesh.explicit_axes
    return typed


def _varies(leaf: jax.Array, axes: tuple[Hashable, ...]) -> bool:
    total = jnp.sum(leaf)
    return jax.typeof(total) != jax.typeof(lax.psum(total, axes))


def refuse_pieces(*trees: Flat) -> None:
    """Under `shard_map`, a piece of a matrix looks like a small matrix."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = tuple(axis for axis in mesh.manual_axes if mesh.shape[axis] > 1)
    # Newer versions build `pmap` on `shard_map`, but it maps over whole arrays, as `vmap` does.
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if not axes or "jax._src.pmap" in callers:
        return
    way_out = "If each device holds whole matrices, pass `per_device=True` to the optimizer."
    if not _varies(lax.axis_index(axes), axes):
        raise ValueError(
            "Under shard_map with check_vma=False, a split matrix can't be told from a whole one. "
            f"Remove check_vma=False, or update outside shard_map. {way_out}"
        )
    for path, leaf in (item for tree in trees for item in tree.items()):
        if _varies(leaf, axes):
            raise ValueError(
                f"Under shard_map, {path} or its gradient is split over the devices, and this "
                "optimizer needs whole matrices. Call `init` and `update` outside shard_map, "
                f"under jit, where they take split arrays. {way_out}"
            )


def varying_with(tree: T, others: PyTree) -> T:
    """Under `shard_map`, gives `tree` the type of values that differ between shards if those do."""
    never = sum(jnp.zeros_like(x, jnp.float32).sum() for x in jax.tree.leaves(others)) > 0
    return jax.tree.map(lambda x: jnp.where(never, x, x), tree)
