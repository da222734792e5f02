"""Casts of whole trees. Integers, booleans, random keys and non-arrays are left alone."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

T = TypeVar("T")


def cast_floats(tree: T, dtype: DTypeLike) -> T:
    """Casts the floating-point leaves to `dtype`."""

    def cast(leaf: jax.Array) -> jax.Array:
        is_float = hasattr(leaf, "astype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype(dtype) if is_float else leaf

    return jax.tree.map(cast, tree)


def to_f32(tree: T) -> T:
    """Casts the floating-point leaves to float32."""
    return cast_floats(tree, jnp.float32)


def to_bf16(tree: T) -> T:
    """Casts the floating-point leaves to bfloat16."""
    return cast_floats(tree, jnp.bfloat16)


def to_f16(tree: T) -> T:
    """Casts the floating-point leaves to float16."""
    return cast_floats(tree, jnp.float16)
