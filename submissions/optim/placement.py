"""Runs a whole optimizer on the mesh that the weights are on, of whatever kind it is."""

import traceback
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from .paths import Flat
from .role import Shape
from .trees import PyTree

T = TypeVar("T")


def _sharding_of(leaf: jax.Array) -> Any:
    """Returns the leaf's sharding. A tracer's has the mesh, but only the explicit axes."""
    is_traced = isinstance(leaf, jax.core.Tracer)
    return getattr(jax.typeof(leaf) if is_traced else leaf, "sharding", None)


def _meshes(weights: Flat) -> dict[str, NamedSharding]:
    found = {path: _sharding_of(leaf) for path, leaf in weights.items()}
    return {p: s for p, s in found.items() if isinstance(s, NamedSharding) and not s.mesh.empty}


def _stack_spec(shape: Shape, axes: Iterable[tuple[Hashable, int]]) -> PartitionSpec:
    """Shards along each mesh axis the first dimension that it divides, to keep matrices whole."""
    left, names = list(shape), [list[Hashable]() for _ in shape]
    for name, size in axes:
        if (side := next((n for n, own in enumerate(left) if own % size == 0), None)) is not None:
            left[side] //= size
            names[side].append(name)
    return PartitionSpec(*(tuple(own) or None for own in names))


def init_sharded(
    init: Callable[..., dict[str, Flat]], traced: Flat, weights: Flat
) -> dict[str, Flat]:
    """Returns `init(traced, weights)`, with each shard of the state made on its own device.

    An array with a weight's path is sharded as that weight is. The stacks under "shared" are
    sharded along every axis of the mesh that shards a weight.
    """
    own = _meshes(weights)
    mesh = next((sharding.mesh for sharding in own.values()), None)
    if mesh is None or mesh.manual_axes:
        return jax.jit(init)(traced, weights)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in weights.values())
    used = {name for s in own.values() for name in jax.tree.leaves(tuple(s.spec))}
    used |= set(mesh.auto_axes if is_traced else ())
    axes = [(name, size) for name, size in mesh.shape.items() if name in used]

    def place(group: str, path: str, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
        if group == "shared":
            return NamedSharding(mesh, _stack_spec(leaf.shape, axes))
        return own.get(path, NamedSharding(mesh, PartitionSpec()))

    shapes = jax.eval_shape(init, *_shapes_of((traced, weights)))
    places = {g: {p: place(g, p, x) for p, x in group.items()} for g, group in shapes.items()}
    if not is_traced:
        return jax.jit(with_output_shardings(init, places, weights), out_shardings=places)(
            traced, weights
        )
    if mesh.explicit_axes:
        return with_output_shardings(init, places, weights)(traced, weights)
    state = init(traced, weights)
    shared = lax.with_sharding_constraint(state.pop("shared"), places["shared"])
    per_parameter = {
        g: {p: sharded_like(x, weights[p]) for p, x in own.items()} for g, own in state.items()
    }
    return per_parameter | {"shared": shared}


def sharded_like(leaf: jax.Array, other: jax.Array) -> jax.Array:
    """Returns `leaf`, tied to `other` so that XLA shards the two alike on automatic axes."""
    return jnp.where(True, leaf, other.astype(leaf.dtype))


def _shapes_of(tree: T) -> T:
    """Returns the shapes and dtypes, without shardings."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.result_type(x)), tree)


def with_output_shardings(
    function: Callable[..., T], like: PyTree, weights: Flat
) -> Callable[..., T]:
    """Returns the function with explicit axes made automatic, and results sharded as `like`."""
    mesh = next((sharding.mesh for sharding in _meshes(weights).values()), None)
    if mesh is None or not mesh.explicit_axes:
        return function
    axes = mesh.explicit_axes

    def spec_of(leaf: jax.Array | NamedSharding) -> PartitionSpec:
        spec = (leaf if isinstance(leaf, NamedSharding) else jax.typeof(leaf).sharding).spec
        entries = (jax.tree.leaves(entry) for entry in spec)
        return PartitionSpec(*(tuple(n for n in e if n in axes) or None for e in entries))

    def with_auto_axes(*args: PyTree) -> T:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            specs = jax.tree.map(spec_of, like)
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=specs)(*args)

    return with_auto_axes


def _varies(leaf: jax.Array, axes: tuple[Hashable, ...]) -> bool:
    total = jnp.sum(leaf)
    return jax.typeof(total) != jax.typeof(lax.psum(total, axes))


def refuse_sharded(*trees: Flat) -> None:
    """Raises `ValueError` under `shard_map` if a leaf is a shard, which would pass for a matrix."""
    mesh = jax.sharding.get_abstract_mesh()
    axes = tuple(axis for axis in mesh.manual_axes if mesh.shape[axis] > 1)
    # Newer versions build `pmap` on `shard_map`, but it maps over whole arrays, as `vmap` does.
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if not axes or "jax._src.pmap" in callers:
        return
    hint = "If each device holds whole matrices, pass `per_device=True` to the optimizer."
    if not _varies(lax.axis_index(axes), axes):
        raise ValueError(
            "Under shard_map with check_vma=False, a split matrix can't be told from a whole one. "
            f"Remove check_vma=False, or update outside shard_map. {hint}"
        )
    for path, leaf in (item for tree in trees for item in tree.items()):
        if _varies(leaf, axes):
            raise ValueError(
                f"Under shard_map, {path} or its gradient is split over the devices, and this "
                "optimizer needs whole matrices. Call `init` and `update` outside shard_map, "
                f"under jit, where they take split arrays. {hint}"
            )


def varying_like(tree: T, others: PyTree) -> T:
    """Under `shard_map`, marks `tree` as varying along the axes along which `others` vary."""
    never = sum(jnp.zeros_like(x, jnp.float32).sum() for x in jax.tree.leaves(others)) > 0
    return jax.tree.map(lambda x: jnp.where(never, x, x), tree)
