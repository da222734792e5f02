"""Tells weights that were trained from weights that were drawn at random."""

import dataclasses
import re

import jax
import jax.numpy as jnp

from .linalg import EXACT
from .matrices import cut_of
from .paths import named_leaves
from .role import Role, Roles
from .trees import Params

_ADAPTER = re.compile(r"(^|[^a-z])(lora|adapters?)([^a-z]|$)")
_LOOKED_AT, _SIDE, _NARROWEST = 9, 256, 8  # So many matrices, and a corner of each of this side.


def is_fine_tuning(params: Params, roles: Roles) -> jax.Array:
    """True if most matrices look trained, or if some are named as adapters of a trained model."""
    leaves = named_leaves(params)
    if any(_ADAPTER.search(leaf.path.lower()) for leaf in leaves):
        return jnp.array(True)
    pairs = zip(leaves, jax.tree.leaves(roles), strict=True)
    found = [(x.value, role) for x, role in pairs if min(role.fold or [0]) >= _NARROWEST]
    votes = (_vote(*pair) for pair in found[:: len(found) // _LOOKED_AT + 1])
    return sum(votes, jnp.int32(0)) > 0


def has_new_head(params: Params, roles: Roles) -> jax.Array:
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(roles), strict=True)
    return sum((_vote(*pair) for pair in pairs if pair[1].kind == "head"), jnp.int32(0)) <= 0


def _vote(weights: jax.Array, role: Role) -> jax.Array:
    cut = cut_of(dataclasses.replace(role, kind="hidden", parts=()), role.shape, "")
    assert cut is not None
    corner = jax.tree.leaves(cut.fold(weights))[0][:_SIDE, :_SIDE].astype(jnp.float32)
    return _is_correlated(corner.T if corner.shape[0] < corner.shape[1] else corner)


@jax.jit
def _is_correlated(matrix: jax.Array) -> jax.Array:
    """Returns 1 if the columns are more correlated than chance, -1 if not, and 0 for a constant.

    Between n random columns of m entries, m times the mean squared correlation is 1, with a
    deviation of 2 / n. Orthogonal ones have less, and training makes it far more.
    """

    def unit(x: jax.Array, axis: int) -> jax.Array:
        return x / (jnp.linalg.norm(x, axis=axis, keepdims=True) + 1e-30)

    rows, n = jnp.any(matrix != 0, axis=1).sum().astype(jnp.float32), matrix.shape[1]
    even = unit(unit(unit(unit(matrix, 1), 0), 1), 0)  # A fused matrix's parts may differ in size.
    columns = unit(even - jnp.median(even), 0)
    gram = jnp.matmul(columns.T, columns, precision=EXACT)
    excess = rows * jnp.sum(jnp.square(jnp.triu(gram, 1))) / max(n * (n - 1) / 2, 1) - 1
    return jnp.where(jnp.ptp(matrix) > 0, jnp.where(excess > 12 / n, 1, -1), 0).astype(jnp.int32)
