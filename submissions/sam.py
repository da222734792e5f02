"""SAM on AdamW: the gradient is taken a short way uphill, in a second pass (arXiv 2010.01412)."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

from .core import AdamSettings, Context, Gradient, Submission, setting


@dataclass(frozen=True, kw_only=True)
class SamSettings(AdamSettings):
    """AdamW's hyperparameters, and SAM's radius."""

    rho: float = setting(0.02, "How far uphill the second gradient is taken.", at_least=0)


def gradient(
    s: SamSettings, gradient_at: Callable[[optax.Params], Gradient], params: optax.Params
) -> Gradient:
    """Returns the gradient at w + rho g / ‖g‖, with the loss and batch-norm statistics at w."""
    here = gradient_at(params)
    norm = here.norm()
    scale = s.rho / jnp.where(norm > 0, norm, 1)
    uphill = gradient_at(jax.tree.map(lambda p, g: p + scale * g, params, here.grads))
    return here._replace(grads=uphill.grads)


def build(s: SamSettings, context: Context) -> optax.GradientTransformation:
    """Returns AdamW, which gets the gradient that `gradient` returns."""
    return context.descend(optax.scale_by_adam(b1=s.beta1, b2=s.beta2, eps=s.epsilon))


SUBMISSION = Submission(
    SamSettings,
    build,
    gradient=gradient,
    batch_sizes={"finewebedu_lm": 32},  # Two passes over 64 do not fit the official GPUs.
    traced=True,
    finite_updates=True,
)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
