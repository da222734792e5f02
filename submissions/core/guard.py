"""The step: keeps a bad gradient or a bad update from changing anything."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from .state import Carry
from .step_config import StepConfig

T = TypeVar("T")


class Guarded(NamedTuple):
    carry: Carry
    applied: jax.Array
    bad_updates: jax.Array | None  # For each parameter, if the update was checked.


def guarded(
    config: StepConfig,
    good: jax.Array,
    rate: jax.Array,
    update: Callable[[Carry], Carry],
    old: Carry,
) -> Guarded:
    """Applies `update` if the gradient is `good` and the new weights are finite.

    On a CPU a branch is free and updates in place, where selecting copies the old state. An
    accelerator has to send a branch's condition to the host, which would then stop running ahead.
    """
    leaves = len(config.roles)
    skip = Guarded(old, jnp.array(False), jnp.zeros(leaves, bool) if config.checks_update else None)

    def attempt(old: Carry) -> Guarded:
        new = jax.tree.map(lambda new, was: jnp.asarray(new, was.dtype), update(old), old)
        if not config.checks_update:
            return Guarded(new, jnp.array(True), None)
        bad = jnp.stack(jax.tree.leaves(jax.tree.map(_spoiled, new.params, old.params)))
        # Some optimizers divide by the rate, which a warm-up starts at 0. That can spoil an
        # estimate in their state while the weights stay finite, and must not halt the schedule.
        bad |= (rate == 0) & (
            _nan_count(new.state["optimizer"]) > _nan_count(old.state["optimizer"])
        )
        kept = _select(~bad.any(), new, old)
        kept.state["step"] = jnp.where(rate == 0, new.state["step"], kept.state["step"])
        return Guarded(kept, ~bad.any(), bad)

    if config.layout.is_on_cpu:
        return jax.lax.cond(good, attempt, lambda old: skip._replace(carry=old), old)
    return _select(good, attempt(old), skip)


def _spoiled(new: jax.Array, old: jax.Array) -> jax.Array:
    """A weight that was infinite already, such as a mask, is not the optimizer's fault."""
    return jnp.any(~jnp.isfinite(new) & jnp.isfinite(old))


def _nan_count(state: optax.OptState) -> jax.Array:
    """It counts single numbers only, which takes no pass over the state."""
    numbers = [
        x for x in jax.tree.leaves(state) if not x.ndim and jnp.issubdtype(x.dtype, jnp.floating)
    ]
    return jnp.sum(jnp.array([jnp.isnan(x) for x in numbers], bool))


def _select(condition: jax.Array, new: T, old: T) -> T:
    return jax.tree.map(lambda a, b: b if a is b else jnp.where(condition, a, b), new, old)
