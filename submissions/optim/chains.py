"""The links that the shared step and the whole optimizers put around a direction."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from .role import STACK, Role, Roles
from .trees import Params, Scalar, Updates, as_float, safe_sqrt

DecayMask = Literal["all", "matrices", "by_role", "hidden"]

_CLIP_EPSILON = 1e-6  # As in the benchmark's reference.


def leaf_squares(tree: Updates) -> list[jax.Array]:
    """Returns each leaf's squared norm, in float32."""
    return [as_float(jnp.sum(jnp.square(leaf))) for leaf in jax.tree.leaves(tree)]


def global_norm(tree: Updates) -> jax.Array:
    return safe_sqrt(as_float(sum(leaf_squares(tree))))


def clipped(grads: Updates, norm: jax.Array, limit: Scalar | None) -> Updates:
    if limit is None:
        return grads
    factor = jnp.minimum(limit / (norm + _CLIP_EPSILON), 1)
    return jax.tree.map(lambda g: g * factor.astype(g.dtype), grads)


def clip(limit: Scalar | None) -> optax.GradientTransformation:
    return optax.stateless(lambda grads, _: clipped(grads, global_norm(grads), limit))


def add_decay(decay: Scalar, mask: DecayMask, roles: Roles) -> optax.GradientTransformation:
    """Adds `decay * p` to the leaves that `mask` selects. Unlike optax's, it has no state."""

    def decayed(u: jax.Array, p: jax.Array) -> jax.Array:
        return u if mask == "matrices" and p.ndim < 2 else u + decay * p

    def by_role(role: Role, update: Updates, weights: Params) -> Updates:
        is_decayed = role.kind == "hidden" if mask == "hidden" else role.is_matrix
        return jax.tree.map(decayed, update, weights) if is_decayed else update

    if mask in ("by_role", "hidden"):
        return optax.stateless(lambda u, params: jax.tree.map(by_role, roles, u, params))
    return optax.stateless_with_tree_map(decayed)


def sparing_frozen(
    decay: optax.GradientTransformation, roles: Roles
) -> optax.GradientTransformationExtraArgs:
    """Applies a stateless decay, but not to a parameter whose gradient `grad` is zero throughout.

    Each slice of a stack counts alone. Looking at the gradient, and not at the direction, lets
    XLA do this in the pass that takes the gradient's norm.
    """

    def update(
        updates: Updates,
        state: optax.OptState,
        params: Params | None = None,
        *,
        grad: Updates,
        **_: object,
    ) -> tuple[Updates, optax.OptState]:
        return decay.update(updates, state, jax.tree.map(_if_trained, grad, params, roles))

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


@functools.partial(jax.jit, static_argnums=2)  # Layers of one shape are then traced once.
def _if_trained(grad: jax.Array, weights: jax.Array, role: Role) -> jax.Array:
    return jnp.where(jnp.sum(jnp.square(grad), own_axes(role), keepdims=True) > 0, weights, 0)


def own_axes(role: Role) -> tuple[int, ...] | None:
    """Returns the axes of each matrix in a stack, or `None` for all of a vector's."""
    return tuple(axis for axis, letter in enumerate(role.axes) if letter != STACK) or None


def taking_any_extras(link: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Its `update` gets those of the extra arguments that its signature names."""
    named = inspect.signature(link.update).parameters
    takes_all = isinstance(link, optax.GradientTransformationExtraArgs) and any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in named.values()
    )

    def update(
        grads: Updates, state: optax.OptState, params: Params | None = None, **extra: Any
    ) -> tuple[Updates, optax.OptState]:
        taken = {name: value for name, value in extra.items() if takes_all or name in named}
        return link.update(grads, state, params, **taken)

    return optax.GradientTransformationExtraArgs(link.init, update)


def named_chain(
    links: Mapping[str, optax.GradientTransformation],
) -> optax.GradientTransformationExtraArgs:
    """As optax's, but its state is a plain dict in every version, which flax can save."""
    chain = optax.chain(*links.values())

    def update(
        grads: Updates, state: dict[str, Any], params: Params | None = None, **extra: Any
    ) -> tuple[Updates, dict[str, Any]]:
        updates, states = chain.update(grads, [state[name] for name in links], params, **extra)
        return updates, dict(zip(links, states, strict=True))

    return optax.GradientTransformationExtraArgs(
        lambda params: dict(zip(links, chain.init(params), strict=True)), update
    )


def averaged(average: Params, weights: Params, rate: Scalar, count: jax.Array) -> Params:
    """`count` starts at 1. Early on this is the plain mean, so the start leaves no bias."""
    share = jnp.maximum(rate, 1 / count)
    return jax.tree.map(lambda a, p: a + share.astype(a.dtype) * (p - a), average, weights)


def growing_rate(span_factor: Scalar, count: jax.Array) -> jax.Array:
    """The rate of an average that spans a share of the steps so far (arXiv 1212.1824)."""
    return 1 / (1 + span_factor * (count - 1))
