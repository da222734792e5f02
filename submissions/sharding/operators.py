"""The operators of Megatron-style tensor parallelism, for use under `jax.shard_map`.

See Shoeybi et al. 2019, arXiv 1909.08053. Each takes a tree of arrays and a mesh axis's name.

They have no backward rule that communicates. With `check_vma` on, JAX knows which values are the
same on every shard and sums exactly where the derivative needs it, so they only declare that. With
it off, a gradient taken inside `shard_map` and one taken outside need different backward rules, and
an operator can't see which it is in. So there they run forward, and refuse to be differentiated.
"""

import functools
from collections.abc import Callable
from typing import NoReturn, TypeVar

import jax
from jax import lax

from .._jax_versions import gather_invariant, to_varying, varying_axes

T = TypeVar("T")


def copy_to_shards(tree: T, axis_name: str, *, mean: bool = False) -> T:
    """Returns `tree`. Its gradient is the sum of the shards' gradients, or their mean.

    It goes before a layer whose weights are split by columns.
    """

    def copy(x: jax.Array) -> jax.Array:
        x = _scale_gradient(x, 1 / lax.axis_size(axis_name)) if mean else x
        is_new = is_checked(axis_name) and axis_name not in varying_axes(x)
        return to_varying(x, axis_name) if is_new else x

    return _each(copy, tree, axis_name)


def sum_shards(tree: T, axis_name: str) -> T:
    """Returns the sum over the shards. Its backward pass is the identity.

    It goes after a layer whose weights are split by rows.
    """
    return _each(lambda x: lax.psum(x, axis_name), tree, axis_name)


def take_shard(tree: T, axis_name: str, axis: int = -1) -> T:
    """Returns this shard's equal slice of `axis`."""

    def take(x: jax.Array) -> jax.Array:
        size, remainder = divmod(x.shape[axis], lax.axis_size(axis_name))
        if remainder:
            raise ValueError(
                f"Axis {axis} of shape {x.shape} does not divide into the "
                f"{lax.axis_size(axis_name)} shards of {axis_name!r}. Pad it first."
            )
        return lax.dynamic_slice_in_dim(x, lax.axis_index(axis_name) * size, size, axis % x.ndim)

    return _each(take, copy_to_shards(tree, axis_name), axis_name)


def gather_shards(tree: T, axis_name: str, axis: int = -1) -> T:
    """Returns all shards' slices, joined along `axis`. It undoes `take_shard`."""

    def gather(x: jax.Array) -> jax.Array:
        if is_checked(axis_name):
            return gather_invariant(x, axis_name, axis % x.ndim)
        return lax.all_gather(x, axis_name, axis=axis % x.ndim, tiled=True)

    return _each(gather, copy_to_shards(tree, axis_name), axis_name)


def is_checked(axis_name: str) -> bool:
    """Returns whether the surrounding `shard_map` has `check_vma` on."""
    try:
        return axis_name in varying_axes(lax.axis_index(axis_name))
    except NameError:
        raise ValueError(
            f"There is no mesh axis {axis_name!r} here. Call this inside `jax.shard_map`, with "
            "the name of one of its axes."
        ) from None


def _each(function: Callable[[jax.Array], jax.Array], tree: T, axis_name: str) -> T:
    if not is_checked(axis_name):
        tree = jax.tree.map(_forward_only, tree)
    return jax.tree.map(function, tree)


@jax.custom_jvp
def _forward_only(x: jax.Array) -> jax.Array:
    return x


@_forward_only.defjvp
def _refuse(primals: object, tangents: object) -> NoReturn:
    raise ValueError(
        "Tensor-parallel operators can be differentiated only under `jax.shard_map` with "
        "check_vma=True, its default. Without that, gradients could be wrong by a factor of the "
        "number of shards. Remove check_vma=False."
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _scale_gradient(x: jax.Array, factor: float) -> jax.Array:
    return x


_scale_gradient.defjvp(lambda factor, primals, tangents: (primals[0], tangents[0] * factor))
