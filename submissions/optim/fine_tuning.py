"""Makes an optimizer's steps smaller if its first weights are trained ones, not random ones."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from .matrices import reshape_for
from .role import Role, Roles
from .trees import Params, Updates, as_float

Array: TypeAlias = jax.Array | np.ndarray

STEP_FACTOR = 0.05  # Fitted on the benchmark cases `new_classes` and `new_style`.
_SAMPLED_MATRICES = 9  # At most so many hidden matrices are tested for training,
_SAMPLED_SIDE = 256  # each by its first rows and columns.
_SMALLEST_SIDE = 8  # A narrower matrix is not tested.
_LOW_RANK = 4  # An adapter's second matrix widens its input at least so many times.
_LOG = logging.getLogger(__name__)


class FineTuningState(NamedTuple):
    """What the updates are multiplied by. A head that was drawn at random has a factor of 1."""

    factor: jax.Array
    head_factor: jax.Array


def with_fine_tuning(
    chain: Mapping[str, optax.GradientTransformation], roles: Roles, fine_tuning: bool | None
) -> Mapping[str, optax.GradientTransformation]:
    """Ends a `named_chain` with a transformation that shortens the steps of trained weights.

    Args:
        chain: The optimizer's transformations.
        roles: A tree like the parameters, with each one's `Role`.
        fine_tuning: If `None`, the weights that `init` gets decide.
    """

    def init(params: Params) -> FineTuningState:
        if fine_tuning is False:
            return FineTuningState(as_float(1), as_float(1))
        params = jax.lax.stop_gradient(params)
        is_on = is_fine_tuning(params, roles) if fine_tuning is None else True
        factor = as_float(jnp.where(is_on, STEP_FACTOR, 1))
        return FineTuningState(factor, jnp.where(_has_trained_head(params, roles), factor, 1))

    def update(
        updates: Updates, state: FineTuningState, params: Params | None = None
    ) -> tuple[Updates, FineTuningState]:
        def scaled(update: jax.Array, role: Role) -> jax.Array:
            factor = state.head_factor if role.kind == "head" else state.factor
            return update * factor.astype(update.dtype)

        return jax.tree.map(scaled, updates, roles), state

    return {**chain, "fine_tuning": optax.GradientTransformation(init, update)}


def log_fine_tuning(is_on: ArrayLike) -> None:
    """Tells the user if the steps are scaled down."""
    if is_on:
        _LOG.warning(
            "Sprint is fine-tuning: its steps are %g times the usual ones, except in a new head. "
            "If the first weights are not trained ones, set fine_tuning to false.",
            STEP_FACTOR,
        )


class _WeightSample(NamedTuple):
    """The little that must be read of the weights to tell whether they were trained."""

    submatrices: list[Array]  # Of some hidden matrices.
    are_adapters: Array

    def shows_training(self) -> Array:
        """Returns whether the weights look trained. On NumPy's arrays it compiles nothing."""
        return (sum(map(_training_score, self.submatrices)) > 0) | self.are_adapters


def _sample_weights(params: Params, roles: Roles) -> _WeightSample:
    leaves = list(zip(jax.tree.leaves(params), jax.tree.leaves(roles), strict=True))
    hidden = [
        (weights, role) for weights, role in leaves if min(role.fold or [0]) >= _SMALLEST_SIDE
    ]
    sampled = hidden[:: len(hidden) // _SAMPLED_MATRICES + 1]
    submatrices = [_submatrix(weights, role) for weights, role in sampled]
    return _WeightSample(submatrices, _are_adapters(leaves))  # type: ignore[arg-type]


def is_fine_tuning(params: Params, roles: Roles) -> Array:
    """Returns whether most hidden matrices look trained, or the matrices are low-rank adapters."""
    return _sample_weights(params, roles).shows_training()


def is_pretrained(params: Params, roles: Roles) -> bool | None:
    """Returns whether the weights were trained, or `None` if they are only shapes or tracers.

    Args:
        params: A model's first weights. They may be sharded, balanced over several hosts.
        roles: A tree like the parameters, with each one's `Role`.
    """
    leaves = jax.tree.leaves(params)
    if any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) for leaf in leaves):
        return None
    shardings = (getattr(leaf, "sharding", None) for leaf in leaves)
    mesh = next((x.mesh for x in shardings if isinstance(x, jax.NamedSharding)), None)
    replicated = mesh and jax.NamedSharding(mesh, jax.P())
    with jax.ensure_compile_time_eval():  # The caller may be inside a trace of its own.
        read = jax.jit(lambda weights: _sample_weights(weights, roles), out_shardings=replicated)
        return bool(jax.device_get(read(params)).shows_training())


def _are_adapters(leaves: list[tuple[jax.Array, Role]]) -> jax.Array:
    """Returns whether every second matrix widens its input and is zero, as LoRA's B does.

    Such pairs compute nothing without a trained model around them (arXiv 2106.09685). One more
    matrix, such as a new head, is allowed.
    """
    matrices = [(x, _as_hidden(role).fold or (0, 0)) for x, role in leaves if role.is_matrix]
    widening = [x for x, (fan_in, fan_out) in matrices if _LOW_RANK * fan_in <= fan_out]
    pairs = len(matrices) // 2
    if pairs < 2 or len(widening) < pairs:
        return jnp.array(False)
    return jnp.sum(jnp.array([~jnp.any(x) for x in widening])) == pairs


def _has_trained_head(params: Params, roles: Roles) -> Array | bool:
    leaves = zip(jax.tree.leaves(params), jax.tree.leaves(roles), strict=True)
    return (
        sum(_training_score(_submatrix(x, role)) for x, role in leaves if role.kind == "head") > 0
    )


def _as_hidden(role: Role) -> Role:
    return dataclasses.replace(role, kind="hidden", parts=())


def _submatrix(weights: jax.Array, role: Role) -> jax.Array:
    """Returns the top left of the parameter's first matrix, transposed if it is wide."""
    reshape = reshape_for(_as_hidden(role), role.shape, "")
    assert reshape is not None
    submatrix = jax.tree.leaves(reshape.to_matrices(weights))[0][
        :_SAMPLED_SIDE, :_SAMPLED_SIDE
    ].astype(jnp.float32)
    return submatrix if len(submatrix) >= submatrix.shape[1] else submatrix.T


def _training_score(matrix: Array) -> Array:
    """Returns 1 if the columns are more correlated than chance, -1 if not, and 0 for a constant.

    Between n random columns of m entries, m times the mean squared correlation is 1, with a
    deviation of 2 / n. Orthogonal ones have less, and training makes it far more.
    """
    xp: Any = np if isinstance(matrix, np.ndarray) else jnp

    def unit(x: Array, axis: int) -> Array:
        return x / (xp.linalg.norm(x, axis=axis, keepdims=True) + 1e-30)

    rows = xp.any(matrix != 0, axis=1).sum().astype("float32")
    n = matrix.shape[1]
    # Normalise rows and columns in turn, since a fused matrix's parts may differ in scale.
    balanced = unit(unit(unit(unit(matrix, 1), 0), 1), 0)
    columns = unit(balanced - xp.median(balanced), 0)
    with jax.default_matmul_precision("highest"):
        gram = columns.T @ columns
    excess = rows * xp.sum(xp.square(xp.triu(gram, 1))) / max(n * (n - 1) / 2, 1) - 1
    return xp.where(xp.ptp(matrix) > 0, xp.where(excess > 12 / n, 1, -1), 0)
