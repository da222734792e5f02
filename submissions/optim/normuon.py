"""NorMuon's addition to Muon: a second moment for each output neuron."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from .dtypes import in_float32
from .moments import ema, matrix_leaves, safe_sqrt
from .trees import Params, Scalar, Updates


class ScaleByNeuronRmsState(NamedTuple):
    """The second moment of each output neuron."""

    nu: Updates  # Of shape (1, fan-out).


def scale_by_neuron_rms(decay: Scalar = 0.95, eps: Scalar = 1e-10) -> optax.GradientTransformation:
    """Chained after `scale_by_muon`, this gives NorMuon (Li et al. 2025, arXiv 2510.05491).

    For leaves of shape (fan-in, fan-out), whose columns are the neurons. Given Muon's update O:

        v ← EMA(the mean of O² over each column)
        N = O / (√v + eps)
        U = N · ‖O‖ / ‖N‖

    The last line is that of the authors' code. It keeps Muon's norm, so Muon's learning rate
    carries over, and it cancels the bias of v.

    Args:
        decay: Decay of the second moment v.
        eps: Added to the denominators.
    """

    def mean_squares(update: jax.Array) -> jax.Array:
        return jnp.mean(jnp.square(update), axis=0, keepdims=True)

    def normalize(update: jax.Array, squares: jax.Array, nu: jax.Array) -> jax.Array:
        # Both norms follow from the columns' mean squares, without another pass over the matrix.
        scales = 1 / (safe_sqrt(nu) + eps)
        old_rms = safe_sqrt(jnp.mean(squares))
        new_rms = safe_sqrt(jnp.mean(squares * jnp.square(scales)))
        return update * (scales * old_rms / (new_rms + eps))

    def init(params: Params) -> ScaleByNeuronRmsState:
        matrix_leaves(params)  # It refuses any other leaf.
        return ScaleByNeuronRmsState(nu=jax.tree.map(lambda p: jnp.zeros_like(p[:1]), params))

    def update(
        updates: Updates, state: ScaleByNeuronRmsState, params: Params | None = None
    ) -> tuple[Updates, ScaleByNeuronRmsState]:
        squares = jax.tree.map(mean_squares, updates)
        nu = ema(state.nu, squares, decay)
        return jax.tree.map(normalize, updates, squares, nu), ScaleByNeuronRmsState(nu=nu)

    return in_float32(init, update, on_matrices=True)
