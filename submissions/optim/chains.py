"""Weight decay, and the passing of optax's extra arguments along a chain."""

import inspect
from typing import Any, Literal

import jax
import optax

from .trees import Params, PyTree, Scalar, Updates

DecayMask = Literal["all", "matrices", "by_role", "hidden"]


def add_decayed_weights(
    weight_decay: Scalar, mask: DecayMask, roles: PyTree
) -> optax.GradientTransformation:
    """Adds `weight_decay * p` to the leaves that `mask` selects. Unlike optax's, it has no state.

    Only the masks "by_role" and "hidden" need `roles`, a tree with each parameter's `Role`.
    """

    def decayed(u: jax.Array, p: jax.Array) -> jax.Array:
        return u if mask == "matrices" and p.ndim < 2 else u + weight_decay * p

    def by_role(role: Any, update: Updates, weights: Params) -> Updates:
        is_decayed = role.kind == "hidden" if mask == "hidden" else role.is_matrix
        return jax.tree.map(decayed, update, weights) if is_decayed else update

    if mask in ("by_role", "hidden"):
        return optax.stateless(lambda u, params: jax.tree.map(by_role, roles, u, params))
    return optax.stateless_with_tree_map(decayed)


def with_named_extra_args(
    inner: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Passes the transformation only those extra arguments that its `update` names."""
    named = inspect.signature(inner.update).parameters
    takes_all = isinstance(inner, optax.GradientTransformationExtraArgs) and any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in named.values()
    )

    def update(
        grads: Updates, state: optax.OptState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, optax.OptState]:
        taken = {name: value for name, value in extra.items() if takes_all or name in named}
        return inner.update(grads, state, params, **taken)

    return optax.GradientTransformationExtraArgs(inner.init, update)
