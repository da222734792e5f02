"""NorMuon (Li et al. 2025, arXiv 2510.05491): Muon with a second moment for each output."""

import jax
import jax.numpy as jnp
import optax

from submissions import optim
from submissions.core import Context, Submission
from submissions.muon import MuonSettings
from submissions.optim.trees import Params, Scalar, Updates, ema


def scale_by_outputs(decay: Scalar = 0.95) -> optax.GradientTransformation:
    """For leaves of shape (fan-in, fan-out). The result has a root mean square of 0.2."""

    def squares(tree: Updates) -> Updates:
        return jax.tree.map(lambda x: jnp.mean(x * x, 0, keepdims=True), tree)

    def scaled(update: jax.Array, moment: jax.Array) -> jax.Array:
        even = update / (jnp.sqrt(moment) + 1e-10)
        return even * (0.2 / (jnp.sqrt(jnp.mean(even * even)) + 1e-10))

    def update(
        updates: Updates, moments: Updates, params: Params | None = None
    ) -> tuple[Updates, Updates]:
        moments = ema(moments, squares(updates), decay)
        return jax.tree.map(scaled, updates, moments), moments

    return optax.GradientTransformation(lambda p: jax.tree.map(jnp.zeros_like, squares(p)), update)


def build(s: MuonSettings, context: Context) -> optax.GradientTransformation:
    iteration = s.newton_schulz_steps, s.scaling, s.newton_schulz_dtype
    muon = optim.scale_by_muon(s.momentum, s.nesterov, *iteration, spread=context.spread)
    adam = optim.scale_by_nadam(s.beta1, s.beta2, s.epsilon)
    sides = (
        optax.chain(muon, scale_by_outputs()),
        optax.chain(adam, optax.scale(s.adam_rate_factor)),
    )
    return context.descend(context.by_role(*sides))


SUBMISSION = Submission(MuonSettings, build, traced=True, finite_updates=True)
get_batch_size = SUBMISSION.get_batch_size
init_optimizer_state = SUBMISSION.init_optimizer_state
data_selection = SUBMISSION.data_selection
update_params = SUBMISSION.update_params
prepare_for_eval = SUBMISSION.prepare_for_eval
