"""Sprint with one link of its chain swapped for another, which the key `ablation` names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from submissions import sprint
from submissions.core import Context, Submission, setting
from submissions.optim import pacing, recipe
from submissions.optim.chains import clip, named_chain
from submissions.optim.role import Role

Links = dict[str, optax.GradientTransformation]


def _falling_decay(s: sprint.SprintSettings, context: Context) -> Links:
    share = recipe.decay_share(recipe.Recipe(**s.numbers()), context.learning_rate)
    decay = context.add_weight_decay()
    shrunk = optax.scale(share).update
    return {"decay": optax.stateless(lambda u, p: decay.update(u, (), shrunk(p, ())[0])[0])}


def _held_norm(s: "AblatedSettings", context: Context) -> Links:
    """Marin's fit (its issue 6044): a hidden matrix moves by a share of its norm, which is held.

    That norm is the one of a deviation of 0.5 / √fan-in, which is near 0.02 at the official widths.
    At a width of 64, holding the first norm would keep the weights far too small.
    """
    roles, own = context.roles, sprint.links(s, context)
    width = max(min(role.fold) for role in jax.tree.leaves(roles) if role.fold)
    tokens = s.tokens_a_step * context.horizon
    peak = jnp.minimum(0.286 * tokens**-0.395 * width**-0.15 * s.tokens_a_step**0.5, 0.05)
    share = peak * context.learning_rate / s.learning_rate
    rest = optax.chain(own["decay"], own["rate"])

    def chosen(role: Role, direction: jax.Array, weights: jax.Array, other: jax.Array) -> jax.Array:
        if not role.fold:
            return other
        norm = 0.5 * (weights.size / role.fold[0]) ** 0.5
        moved = weights - share * norm * direction / (jnp.linalg.norm(direction) + 1e-30)
        return moved * norm / (jnp.linalg.norm(moved) + 1e-30) - weights

    def update(updates: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
        others, state = rest.update(updates, state, params, **extra)
        return jax.tree.map(chosen, roles, updates, params, others), state

    held = optax.GradientTransformationExtraArgs(rest.init, update)
    return {"decay": optax.identity(), "rate": held}


CHANGES: dict[str, Callable[["AblatedSettings", Context], Links]] = {
    "marin": _held_norm,
    "unpaced": lambda s, x: {"rate": optax.scale(-x.learning_rate)},
    "any_size": lambda s, x: {"size": optax.identity()},
    "one_norm": lambda s, x: {"weigh": clip(s.grad_clip)},
    "plain_decay": _falling_decay,
    "level_decay": lambda s, x: {"decay": pacing.cautious_decay(x.add_weight_decay(), 1)},
}


@dataclass(frozen=True, kw_only=True)
class AblatedSettings(sprint.SprintSettings):
    ablation: str | None = setting(None, f"One of: {'; '.join(CHANGES)}.")
    tokens_a_step: int = setting(512, "For `marin`. The default is `small_lm`'s.", at_least=1)


def build(s: AblatedSettings, context: Context) -> optax.GradientTransformation:
    swapped = CHANGES[s.ablation](s, context) if s.ablation else {}
    return named_chain(sprint.links(s, context) | swapped)


SUBMISSION = Submission(AblatedSettings, build, traced=True, finite_updates=True, clips=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
