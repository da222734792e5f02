"""The arithmetic on trees of arrays that the transformations share."""

from typing import TypeVar

import jax
import jax.numpy as jnp

from .trees import Params, PyTree, Scalar, as_float

T = TypeVar("T")


def matrix_leaves(tree: Params) -> list[jax.Array]:
    """Returns the leaves. Raises `ValueError` unless each is a matrix that is not empty."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if leaf.ndim != 2:
            raise ValueError(
                f"Leaf {jax.tree_util.keystr(path)} has shape {leaf.shape}, but this "
                "transformation takes matrices only. Wrap it in `on_matrices`."
            )
        if leaf.size == 0:
            raise ValueError(
                f"Leaf {jax.tree_util.keystr(path)} has shape {leaf.shape}, and this "
                "transformation takes no empty matrix. Give it `None` in the `folds` of "
                "`on_matrices`."
            )
    return jax.tree.leaves(tree)


def nodes_of(kind: type[T], tree: PyTree) -> list[T]:
    """Finds the states of one kind, however deep they lie in chains and wrappers."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def zeros_like(tree: T) -> T:
    """Returns a tree of zeros with the same shapes and dtypes."""
    return jax.tree.map(jnp.zeros_like, tree)


def ema(average: T, value: T, decay: Scalar) -> T:
    """Returns decay · average + (1 − decay) · value, in the average's dtype."""
    return jax.tree.map(lambda a, x: ((1 - decay) * x + decay * a).astype(a.dtype), average, value)


def square(tree: T) -> T:
    """Returns |x|² for each leaf."""
    return jax.tree.map(lambda x: x * x.conj() if jnp.iscomplexobj(x) else jnp.square(x), tree)


@jax.custom_jvp
def safe_sqrt(x: jax.Array) -> jax.Array:
    """Returns √x, with a derivative of 0 at 0, where an infinite one would make `jax.grad` NaN."""
    return jnp.sqrt(x)


@safe_sqrt.defjvp
def _safe_sqrt_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    root = safe_sqrt(*primals)
    return root, tangents[0] * jnp.where(root == 0, 0, 0.5 / jnp.where(root == 0, 1, root))


def ema_weight(decay: Scalar, count: jax.Array) -> jax.Array:
    """Returns 1 − decay^count, by which to divide a moving average that began at zero."""
    return 1 - decay ** as_float(count)


def adam_direction(mu: T, nu: T, b1: Scalar, b2: Scalar, eps: Scalar, count: jax.Array) -> T:
    """Returns m̂ / (√v̂ + eps), where m̂ and v̂ are the bias-corrected moments."""
    mu_scale = 1 / ema_weight(b1, count)
    nu_scale = 1 / ema_weight(b2, count)
    return jax.tree.map(lambda m, v: (m * mu_scale) / (safe_sqrt(v * nu_scale) + eps), mu, nu)
