"""Sprint as a whole optimizer, for a loop of your own."""

from typing import Any

import jax
import optax

from .any_loop import (
    MAX_STATE_FACTOR,
    LearningRate,
    Optimizer,
    Overrides,
    check_arguments,
    checked_steps,
    for_any_loop,
    is_placeholder,
    schedule_steps,
    without_none,
)
from .baseline import BASELINE
from .chains import add_decayed_weights
from .fine_tuning import log_fine_tuning, with_fine_tuning
from .loop_state import OptimizerState
from .matrix_sharding import MatrixSharding, shardable_count
from .role import Role
from .schedules import warmup_inverse
from .sprint import GRAD_CLIP, hyperparameters_for, transformations
from .transforms import named_chain
from .trees import Params, Scalar
from .wrappers import clip, with_float32_weights, with_growing_average, with_schedule


@check_arguments
def sprint(
    steps: int,
    learning_rate: LearningRate | None = None,
    *,
    roles: Overrides = None,
    per_device: bool = False,
    learning_rate_factor: Scalar = 1,
    grad_clip: float | None = GRAD_CLIP,
    warmup_factor: float = BASELINE.warmup_factor,
    decay_steps_factor: float = 1.0,
    weight_decay: Scalar | None = None,
    beta1: Scalar | None = None,
    gradient_share: Scalar | None = None,
    beta2: Scalar | None = None,
    factor_decay: Scalar | None = None,
    precondition_frequency: int | None = None,
    average_span_factor: Scalar | None = None,
    max_preconditioner_dim: int | None = None,
    max_state_factor: float | None = None,
    weight_decay_factor: Scalar | None = None,
    fine_tuning: bool | None = None,
) -> Optimizer:
    """Returns sprint, with its clipping, schedule, weight decay and weight average.

    For a parameter W with a fan-in of n, at a learning rate η and a weight decay λ:

        U = `scale_by_tiled_soap` for a matrix, or `scale_by_qhadam` for a vector or an embedding
        c = min(1, √(128 / n)) · clip(RMS(W) √n / 0.7, 0.1, 1)
        W ← W − η (c U + λ W),  where λ is 0 for all but the hidden matrices

    Evaluate `averaged_params`. Sprint has no paper of its own: it builds on KL-SOAP (Lin et al.
    2025, arXiv 2509.03378). Unless stated otherwise, `None` leaves a value to sprint's rule for
    a run of this length.

    Args:
        steps: About how long the run will be. Training can go on for longer.
        learning_rate: The peak of sprint's schedule, or a schedule to use in its place.
        roles: Overrides the roles that were found; see `find_roles`.
        per_device: Under `shard_map`, says that each device's arrays are whole matrices.
        learning_rate_factor: Multiplies the learning rate.
        grad_clip: The largest global norm of the gradient, or `None` for no clipping.
        warmup_factor: The warm-up's length, as a fraction of `steps`.
        decay_steps_factor: The learning-rate decay's length, as a fraction of the other steps.
        weight_decay: λ.
        beta1: Decay of the momentum.
        gradient_share: The newest gradient's weight beside the momentum.
        beta2: Decay of the second moment.
        factor_decay: Decay of the Kronecker factors.
        precondition_frequency: Steps between updates of the eigenbases.
        average_span_factor: The fraction of the steps so far that the weight average spans.
        max_preconditioner_dim: A block costs at most as much as a square of this side, or of 512.
        max_state_factor: The state is at most so many times the size of the weights, or 8 times.
        weight_decay_factor: Multiplies the weight decay.
        fine_tuning: Whether the first weights are trained ones. If `None`, their values show it.
    """
    given = without_none(
        weight_decay=weight_decay,
        beta1=beta1,
        gradient_share=gradient_share,
        beta2=beta2,
        factor_decay=factor_decay,
        precondition_frequency=precondition_frequency,
        average_span_factor=average_span_factor,
        max_preconditioner_dim=max_preconditioner_dim,
        max_state_factor=MAX_STATE_FACTOR if max_state_factor is None else max_state_factor,
        weight_decay_factor=weight_decay_factor,
    )
    optimizer = for_any_loop(
        _sprint_chain,
        overrides=roles,
        per_device=per_device,
        steps=checked_steps(steps),
        learning_rate=learning_rate,
        learning_rate_factor=learning_rate_factor,
        grad_clip=grad_clip,
        warmup_factor=warmup_factor,
        decay_steps_factor=decay_steps_factor,
        fine_tuning=fine_tuning,
        **given,
    )

    def init(params: Params) -> OptimizerState:
        state = optimizer.init(params)
        if not is_placeholder(params):  # A callback, because `init` may run under `jit`.
            jax.debug.callback(log_fine_tuning, state.shared["fine_tuning.factor"] < 1)
        return state

    return optax.GradientTransformationExtraArgs(init, optimizer.update)


class _PaddedForAnyMesh(MatrixSharding):
    """Pads the stack of blocks alike on every mesh, so that a saved state fits any other."""

    def padded_count(self, count: int) -> int:
        return shardable_count(count)


def _sprint_chain(
    roles: dict[str, Role],
    *,
    steps: Scalar,
    learning_rate: LearningRate | None,
    learning_rate_factor: Scalar,
    grad_clip: Scalar | None,
    warmup_factor: Scalar,
    decay_steps_factor: Scalar,
    fine_tuning: bool | None,
    **given: Any,
) -> optax.GradientTransformation:
    schedule = learning_rate if callable(learning_rate) else None
    hparams = hyperparameters_for(
        steps,
        learning_rate=learning_rate if schedule is None else None,
        learning_rate_factor=learning_rate_factor,
        **given,
    )

    def chain_at(step_size: jax.Array) -> optax.GradientTransformation:
        chain = transformations(
            hparams,
            roles=roles,
            learning_rate=step_size,
            add_weight_decay=add_decayed_weights(hparams.weight_decay, "hidden", roles),
            spread=_PaddedForAnyMesh(),
        )
        return named_chain(with_fine_tuning({"clip": clip(grad_clip), **chain}, roles, fine_tuning))

    peak_or_schedule: LearningRate = hparams.learning_rate
    if schedule is not None:
        peak_or_schedule = lambda step: learning_rate_factor * schedule(step)  # noqa: E731
    warmup_steps, decay_steps = schedule_steps(steps, warmup_factor, decay_steps_factor)
    scheduled = with_schedule(
        chain_at,
        learning_rate=peak_or_schedule,
        default_schedule=warmup_inverse(1, warmup_steps, decay_steps),
        warmup_steps=warmup_steps,
        can_change=isinstance(learning_rate, jax.Array),
    )
    return with_growing_average(with_float32_weights(scheduled), hparams.average_span_factor)
