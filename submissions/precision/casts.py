"""Casts of whole trees. Integers, booleans, random keys and non-arrays are left alone."""

from typing import Any

import jax
import jax.numpy as jnp


def cast_floats(tree: Any, dtype: Any) -> Any:
    def cast(leaf: Any) -> Any:
        is_float = hasattr(leaf, "astype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype(dtype) if is_float else leaf

    return jax.tree.map(cast, tree)


def to_f32(tree: Any) -> Any:
    return cast_floats(tree, jnp.float32)


def to_bf16(tree: Any) -> Any:
    return cast_floats(tree, jnp.bfloat16)


def to_f16(tree: Any) -> Any:
    return cast_floats(tree, jnp.float16)
