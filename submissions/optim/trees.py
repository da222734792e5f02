"""Names for trees of arrays, and casts between their dtypes."""

from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax

PyTree: TypeAlias = Any  # Python's types can't say "any nesting of containers".
Params: TypeAlias = optax.Params
Updates: TypeAlias = optax.Updates  # Gradients, moments and directions: shaped like the parameters.
Scalar: TypeAlias = float | jax.Array

T = TypeVar("T")


def as_float(number: Scalar) -> jax.Array:
    """Returns the number as a float32 array."""
    return jnp.asarray(number, jnp.float32)


def zero_count() -> jax.Array:
    """Returns an int32 zero."""
    return jnp.zeros((), jnp.int32)


def is_half(leaf: jax.Array) -> bool:
    """Returns whether the leaf is a float of fewer than 32 bits."""
    dtype = jnp.result_type(leaf)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def widened(tree: T) -> T:
    """Casts the half-precision leaves to float32."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if is_half(x) else x, tree)


def cast_like(tree: T, like: PyTree) -> T:
    """Casts each leaf to the dtype of its counterpart in `like`."""
    dtypes = jax.tree.map(jnp.result_type, like)
    return jax.tree.map(lambda x, to: x if jnp.result_type(x) == to else x.astype(to), tree, dtypes)


def refuse_complex(tree: PyTree, who: str) -> None:
    """Raises `TypeError` if a leaf is complex. `who` names the code that can't take it."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if jnp.issubdtype(jnp.result_type(leaf), jnp.complexfloating):
            raise TypeError(
                f"Parameter {jax.tree_util.keystr(path)} is {leaf.dtype}, and {who} takes real "
                "numbers only. Keep its real and imaginary parts as two parameters."
            )
