"""Sprint's update rule and constants, which the submission and `optim.sprint` share.

For a parameter W with a fan-in of n, at a learning rate η and a weight decay λ:

    U = KL-SOAP's direction on blocks of W, or QHAdam's for a vector or an embedding
    c = min(1, √(128 / n)) · clip(RMS(W) √n / 0.7, 0.1, 1)
    W ← W − η (c U + λ W), where λ is 0 for all but the hidden matrices

docs/sprint.md has the whole algorithm, and docs/results.md the races whose speed-ups are quoted.
"""

import collections
import dataclasses
import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .matrices import on_matrices
from .matrix_sharding import MAX_SCALARS, MatrixSharding
from .moments import safe_sqrt
from .qhadam import scale_by_qhadam
from .role import IN, OUT, Role, Roles, size_along
from .tiled_soap import scale_by_tiled_soap
from .transforms import decay_unless_frozen, matrix_axes
from .trees import Params, Scalar, Updates


class Constants(NamedTuple):
    """Every number that was fitted, apart from one in `warmup_inverse` and one in fine-tuning."""

    # These six hold for a run of 500 steps, and come from a joint random search. With a higher
    # learning rate or weight decay, the benchmark model `siren` fails.
    learning_rate: float = 0.063
    weight_decay: float = 0.1  # Decaying only the hidden matrices gains 1.07× (1.02 to 1.32).
    one_minus_beta1: float = 0.1
    gradient_share: float = 0.2  # The newest gradient's weight, which gains 1.11×.
    one_minus_factor_decay: float = 0.2
    average_span_factor: float = 0.12  # The weight average gains 1.36×.
    # A value is multiplied by (500 / total steps)^power. The last power applies to 1 − β₁, the
    # newest gradient's weight and the average's span. benchmarks/ladder.py checks all three.
    learning_rate_power: float = 0.45
    factor_decay_power: float = 0.6
    momentum_power: float = 0.25
    # Shifts the step towards flat directions, which gains 1.12× (1.07 to 1.34).
    flat_power: float = 0.2
    # Above this fan-in, steps shrink as 1 / √fan-in. That puts the official language model's
    # learning rate within the published range.
    full_rate_fan_in: float = 128.0
    # Below `full_rate_scale` times LeCun's scale, a step shrinks in proportion to the weights, down
    # to `smallest_factor` of a full step. `siren` fails if that is 0.15 or more.
    full_rate_scale: float = 0.7
    smallest_factor: float = 0.1


CONSTANTS = Constants()
GRAD_CLIP = 1.0  # The usual value.
# These two limit the cost: with them, sprint adds under 5% to a step of each official workload.
BLOCK_SIZE = 512
_MOST_BASIS_UPDATES = 700  # In a run. It binds only above some 65,000 steps.
_EPSILON = 1e-10  # Far below the gradient of any weight that matters.
_REFERENCE_STEPS = 500
_SHORTEST_RUN = 100  # Nothing shorter was measured, so a shorter run has the values of this one.
_LONGEST_SIDE = 4096  # A longer head is over a vocabulary, whose blocks would cost too much.


class Hyperparameters(NamedTuple):
    """The values for one run, under the submission's names for them."""

    learning_rate: float
    weight_decay: float
    beta1: float
    gradient_share: float
    beta2: float
    factor_decay: float
    precondition_frequency: int
    average_span_factor: float
    max_preconditioner_dim: int = BLOCK_SIZE
    max_state_factor: float | None = None


def hyperparameters_for(
    total_steps: Any,
    *,
    learning_rate_factor: Scalar = 1,
    weight_decay_factor: Scalar = 1,
    **given: Any,
) -> Hyperparameters:
    """Returns the values for a run of this length.

    A given value replaces its own rule and no other. The two factors multiply the result.
    """
    maximum: Any = jnp.maximum if isinstance(total_steps, jax.Array) else max
    ratio = _REFERENCE_STEPS / maximum(total_steps, _SHORTEST_RUN)
    momentum_scale = ratio**CONSTANTS.momentum_power
    beta1 = 1 - CONSTANTS.one_minus_beta1 * momentum_scale
    factor_decay = 1 - CONSTANTS.one_minus_factor_decay * ratio**CONSTANTS.factor_decay_power
    interval = maximum(1 / (1 - factor_decay), total_steps / _MOST_BASIS_UPDATES)
    rules = {
        "learning_rate": CONSTANTS.learning_rate * ratio**CONSTANTS.learning_rate_power,
        "weight_decay": CONSTANTS.weight_decay,
        "beta1": beta1,
        "gradient_share": CONSTANTS.gradient_share * momentum_scale,
        # If √V fell faster than M, the steps would grow wherever the gradient stays zero.
        "beta2": maximum(factor_decay, beta1),
        "factor_decay": factor_decay,
        "precondition_frequency": round(interval),
        "average_span_factor": CONSTANTS.average_span_factor * momentum_scale,
    }
    values = rules | {name: value for name, value in given.items() if value is not None}
    values["learning_rate"] *= learning_rate_factor
    values["weight_decay"] *= weight_decay_factor
    return Hyperparameters(**values)


def transformations(
    hparams: Hyperparameters,
    *,
    roles: Roles,
    learning_rate: Scalar,
    add_weight_decay: optax.GradientTransformation,
    spread: MatrixSharding,
    constants: Constants = CONSTANTS,
) -> dict[str, optax.GradientTransformation]:
    """Returns the transformations of one step in their order, for `named_chain`.

    Args:
        hparams: The run's values.
        roles: A tree like the parameters, with each one's `Role`.
        learning_rate: This step's learning rate, with the schedule applied.
        add_weight_decay: Adds λ W to the parameters that are decayed.
        spread: Shards the work on the blocks over the devices.
        constants: Other values than the fitted ones, for an ablation.
    """
    qhadam = scale_by_qhadam(
        b1=hparams.beta1, b2=hparams.beta2, eps=_EPSILON, gradient_share=hparams.gradient_share
    )
    kl_soap = scale_by_tiled_soap(
        b1=hparams.beta1,
        b2=hparams.beta2,
        eps=_EPSILON,
        gradient_share=hparams.gradient_share,
        factor_decay=hparams.factor_decay,
        tile_size=hparams.max_preconditioner_dim,
        basis_interval=hparams.precondition_frequency,
        whitened_factors=True,
        flat_power=constants.flat_power,
        room=_block_state_limit(roles, hparams.max_state_factor),
        spread=spread,
    )

    def scale_by_size(updates: Updates, params: Params | None) -> Updates:
        scale = functools.partial(_scale_by_weight_size, constants=constants)
        return jax.tree.map(scale, updates, _mean_squares(params, roles, spread), roles)

    return {
        "direction": on_matrices(
            matrices=kl_soap, rest=qhadam, folds=jax.tree.map(_block_role, roles)
        ),
        "size": optax.stateless(scale_by_size),
        "decay": decay_unless_frozen(add_weight_decay, roles),
        "rate": optax.scale(-learning_rate),
    }


@functools.partial(jax.jit, static_argnames="role")  # Layers of one shape are then traced once.
def _scale_by_weight_size(
    update: jax.Array, mean_square: jax.Array, role: Role, constants: Constants
) -> jax.Array:
    """Returns c U. A scale of 1 is that of LeCun's initialisation."""
    fan_in = max(_fan_in(role), 1)
    scale = safe_sqrt(mean_square * fan_in)
    factor = jnp.clip(scale / constants.full_rate_scale, constants.smallest_factor, 1)
    factor *= jnp.minimum(jnp.sqrt(constants.full_rate_fan_in / fan_in), 1)
    return update * factor.astype(update.dtype)


def _mean_squares(params: Params, roles: Roles, spread: MatrixSharding) -> Params:
    """Returns RMS(W)² for each matrix and vector, of which a stack of layers has several."""
    leaves, structure = jax.tree.flatten(params)
    sharded = jax.tree.leaves(spread.shard_like_state(params))
    means, vectors = {}, collections.defaultdict(list)
    for index, role in enumerate(jax.tree.leaves(roles)):
        if role.is_matrix or not role.shape:
            means[index] = jnp.mean(jnp.square(sharded[index]), matrix_axes(role), keepdims=True)
        else:
            vectors[role.shape].append(index)
    # One reduction takes all the vectors of a shape, which saves a GPU a kernel for each.
    for shape, indices in vectors.items():
        squares = [jnp.square(jax.lax.stop_gradient(leaves[index])) for index in indices]
        zeros = [np.zeros((), square.dtype) for square in squares]
        add = functools.partial(jax.tree.map, operator.add)
        sums = jax.lax.reduce(squares, zeros, add, dimensions=[len(shape) - 1])
        for index, total in zip(indices, sums, strict=True):
            means[index] = total[..., None] / max(shape[-1], 1)
    return jax.tree.unflatten(structure, [means[index] for index in range(len(leaves))])


def _fan_in(role: Role) -> int:
    """Returns the fan-in: 1 for a vector, and the width for an embedding, which may be tied."""
    if not role.is_matrix:
        return 1
    own = role.unfused
    return size_along(own.shape, own.axes, OUT if role.kind == "embedding" else IN)


def _block_role(role: Role) -> Role | None:
    """Returns the role by which a parameter is cut into blocks, or `None` if QHAdam trains it."""
    if not role.is_matrix or role.kind == "embedding":
        return None
    matrix = dataclasses.replace(role, kind="hidden")
    return matrix if role.kind == "hidden" or max(matrix.fold or ()) <= _LONGEST_SIDE else None


def _block_state_limit(roles: Roles, max_state_factor: float | None) -> float:
    """Returns how many floats the blocks may take, beside the average and QHAdam's moments."""
    if max_state_factor is None:
        return math.inf
    sizes = [(math.prod(role.shape), _block_role(role)) for role in jax.tree.leaves(roles)]
    taken = sum(size if is_blocked else 3 * size for size, is_blocked in sizes) + MAX_SCALARS
    return max_state_factor * sum(size for size, _ in sizes) - taken
