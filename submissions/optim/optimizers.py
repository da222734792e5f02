"""Muon, SOAP and Shampoo as whole optimizers, for a loop of your own."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import optax
from jax.typing import DTypeLike

from .adam import scale_by_nadam
from .any_loop import (
    MAX_STATE_FACTOR,
    LearningRate,
    Optimizer,
    Overrides,
    check_arguments,
    checked_steps,
    for_any_loop,
    schedule_steps,
    without_none,
)
from .baseline import BASELINE
from .blocks import BlockSize, block_size_within
from .chains import DecayMask, add_decayed_weights
from .matrices import on_matrices
from .muon import scale_by_muon
from .role import Role
from .schedules import warmup_cosine
from .shampoo import scale_by_graft, scale_by_shampoo
from .soap import scale_by_soap
from .transforms import decay_unless_frozen, named_chain
from .trees import Scalar
from .wrappers import clip, with_float32_weights, with_schedule


@check_arguments
def muon(
    steps: int,
    learning_rate: LearningRate = BASELINE.learning_rate,
    weight_decay: Scalar = BASELINE.weight_decay,
    *,
    roles: Overrides = None,
    per_device: bool = False,
    warmup_factor: float = BASELINE.warmup_factor,
    grad_clip: float | None = None,
    weight_decay_mask: DecayMask = "all",
    momentum: Scalar | None = None,
    nesterov: bool | None = None,
    scaling: Literal["match_rms", "spectral"] | None = None,
    dtype: DTypeLike | None = None,
    eps: Scalar | None = None,
    newton_schulz_steps: int | None = None,
) -> Optimizer:
    """Returns Muon on the hidden matrices and NAdam on the rest, as in the submission `muon`.

        U = NewtonSchulz(momentum of G) · 0.2 √max(fan-in, fan-out)
        W ← W − η (U + λ W)

    See `scale_by_muon`, Jordan et al. 2024, and Liu et al. 2025, arXiv 2502.16982.

    Args:
        steps: The length of the run. The learning rate warms up, then follows a cosine to 0.
        learning_rate: η at the peak of that schedule, or a schedule to use in its place.
        weight_decay: λ.
        roles: Overrides the roles that were found; see `find_roles`.
        per_device: Under `shard_map`, says that each device's arrays are whole matrices.
        warmup_factor: The warm-up's length, as a fraction of `steps`.
        grad_clip: The largest global norm of the gradient, or `None` for no clipping.
        weight_decay_mask: Which parameters decay: "all", "matrices", "by_role" or "hidden".
        momentum: Decay of Muon's momentum; 0.95 if `None`.
        nesterov: Whether the momentum looks one step ahead; true if `None`.
        scaling: As in `scale_by_muon`; "match_rms" if `None`.
        dtype: The dtype in which the Newton-Schulz iteration multiplies; bfloat16 if `None`.
        eps: A momentum whose norm is below this is not scaled up to 1; 1e-8 if `None`.
        newton_schulz_steps: The number of iterations; 5 if `None`.
    """
    options = without_none(
        momentum=momentum,
        nesterov=nesterov,
        scaling=scaling,
        dtype=dtype,
        eps=eps,
        newton_schulz_steps=newton_schulz_steps,
    )
    _muon_directions({}, **options)  # A wrong option fails now, and not at `init`.
    return for_any_loop(
        _matrix_chain,
        overrides=roles,
        per_device=per_device,
        directions=_muon_directions,
        steps=checked_steps(steps),
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        warmup_factor=warmup_factor,
        grad_clip=grad_clip,
        **options,
    )


@check_arguments
def soap(
    steps: int,
    learning_rate: LearningRate = BASELINE.learning_rate,
    weight_decay: Scalar = BASELINE.weight_decay,
    *,
    roles: Overrides = None,
    per_device: bool = False,
    warmup_factor: float = BASELINE.warmup_factor,
    grad_clip: float | None = None,
    weight_decay_mask: DecayMask = "all",
    b1: Scalar | None = None,
    b2: Scalar | None = None,
    eps: Scalar | None = None,
    factor_decay: Scalar | None = None,
    block_size: BlockSize | None = None,
    basis_interval: Scalar | None = None,
) -> Optimizer:
    """Returns SOAP on the hidden matrices and Adam on the rest, as in the submission `soap`.

        U = Q_L Adam(Q_Lᵀ G Q_R) Q_Rᵀ,  with the eigenbases Q of EMA(G Gᵀ) and EMA(Gᵀ G)
        W ← W − η (U + λ W)

    See `scale_by_soap`, and Vyas et al. 2024, arXiv 2409.11321.

    Args:
        steps: The length of the run. The learning rate warms up, then follows a cosine to 0.
        learning_rate: η at the peak of that schedule, or a schedule to use in its place.
        weight_decay: λ.
        roles: Overrides the roles that were found; see `find_roles`.
        per_device: Under `shard_map`, says that each device's arrays are whole matrices.
        warmup_factor: The warm-up's length, as a fraction of `steps`.
        grad_clip: The largest global norm of the gradient, or `None` for no clipping.
        weight_decay_mask: Which parameters decay: "all", "matrices", "by_role" or "hidden".
        b1: Decay of Adam's first moment; 0.95 if `None`.
        b2: Decay of its second; 0.99 if `None`.
        eps: Adam's epsilon; 1e-8 if `None`.
        factor_decay: Decay of the Kronecker factors; `b2` if `None`.
        block_size: A block's longest side. If `None`, it is 1,024, or less if that keeps the state
            within 8 times the size of the weights.
        basis_interval: Steps between updates of the eigenbases; 40 if `None`.
    """
    options = without_none(
        b1=b1,
        b2=b2,
        eps=eps,
        factor_decay=factor_decay,
        block_size=block_size,
        basis_interval=basis_interval,
    )
    _soap_directions({}, **options)  # A wrong option fails now, and not at `init`.
    return for_any_loop(
        _matrix_chain,
        overrides=roles,
        per_device=per_device,
        directions=_soap_directions,
        steps=checked_steps(steps),
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        warmup_factor=warmup_factor,
        grad_clip=grad_clip,
        **options,
    )


@check_arguments
def shampoo(
    steps: int,
    learning_rate: LearningRate = BASELINE.learning_rate,
    weight_decay: Scalar = BASELINE.weight_decay,
    *,
    roles: Overrides = None,
    per_device: bool = False,
    warmup_factor: float = BASELINE.warmup_factor,
    grad_clip: float | None = None,
    weight_decay_mask: DecayMask = "all",
    b1: Scalar | None = None,
    b2: Scalar | None = None,
    eps: Scalar | None = None,
    nesterov: bool | None = None,
    block_size: BlockSize | None = None,
    root_interval: Scalar | None = None,
    start_step: Scalar | None = None,
    power: Scalar | None = None,
    grafting: Literal["adam", "sgd"] | None = None,
    grafting_eps: Scalar | None = None,
) -> Optimizer:
    """Returns Shampoo on the hidden matrices and its graft on the rest, as in the submission.

        P = EMA(G Gᵀ)^-power EMA(G) EMA(Gᵀ G)^-power
        W ← W − η (P ‖A‖ / ‖P‖ + λ W),  where A is the grafted method's direction

    See `scale_by_shampoo`, and Shi et al. 2023, arXiv 2309.06497.

    Args:
        steps: The length of the run. The learning rate warms up, then follows a cosine to 0.
        learning_rate: η at the peak of that schedule, or a schedule to use in its place.
        weight_decay: λ.
        roles: Overrides the roles that were found; see `find_roles`.
        per_device: Under `shard_map`, says that each device's arrays are whole matrices.
        warmup_factor: The warm-up's length, as a fraction of `steps`.
        grad_clip: The largest global norm of the gradient, or `None` for no clipping.
        weight_decay_mask: Which parameters decay: "all", "matrices", "by_role" or "hidden".
        b1: Decay of the momentum; the NAdamW baseline's 0.933 if `None`.
        b2: Decay of the Kronecker factors and the second moment; the baseline's 0.9955 if `None`.
        eps: Added to the factors' eigenvalues; 1e-8 if `None`.
        nesterov: Whether the momentum looks one step ahead; true if `None`.
        block_size: A block's longest side. If `None`, it is 1,024, or less if that keeps the state
            within 8 times the size of the weights.
        root_interval: Steps between computations of the inverse roots; 100 if `None`.
        start_step: The step of the first inverse roots; `root_interval` if `None`.
        power: The roots' exponent; 1/4 if `None`.
        grafting: The method that sets each block's step length; "adam" if `None`.
        grafting_eps: Adam's epsilon; 1e-8 if `None`.
    """
    options = without_none(
        b1=b1,
        b2=b2,
        eps=eps,
        nesterov=nesterov,
        block_size=block_size,
        root_interval=root_interval,
        start_step=start_step,
        power=power,
        grafting=grafting,
        grafting_eps=grafting_eps,
    )
    _shampoo_directions({}, **options)  # A wrong option fails now, and not at `init`.
    return for_any_loop(
        _matrix_chain,
        overrides=roles,
        per_device=per_device,
        directions=_shampoo_directions,
        steps=checked_steps(steps),
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        weight_decay_mask=weight_decay_mask,
        warmup_factor=warmup_factor,
        grad_clip=grad_clip,
        **options,
    )


class _Directions(NamedTuple):
    hidden: optax.GradientTransformation
    rest: optax.GradientTransformation


def _muon_directions(
    roles: dict[str, Role],
    dtype: DTypeLike = "bfloat16",
    newton_schulz_steps: int = 5,
    **options: Any,
) -> _Directions:
    return _Directions(
        hidden=scale_by_muon(steps=newton_schulz_steps, dtype=dtype, **options),
        rest=scale_by_nadam(b1=BASELINE.beta1, b2=BASELINE.beta2),
    )


def _soap_directions(
    roles: dict[str, Role],
    b1: Scalar = 0.95,
    b2: Scalar = 0.99,
    eps: Scalar = 1e-8,
    factor_decay: Scalar | None = None,
    block_size: BlockSize | None = None,
    basis_interval: Scalar = 40,
) -> _Directions:
    if block_size is None:
        block_size = block_size_within(list(roles.values()), MAX_STATE_FACTOR)
    hidden = scale_by_soap(
        b1=b1,
        b2=b2,
        eps=eps,
        factor_decay=factor_decay,
        block_size=block_size,
        basis_interval=basis_interval,
    )
    return _Directions(hidden=hidden, rest=optax.scale_by_adam(b1=b1, b2=b2, eps=eps))


def _shampoo_directions(
    roles: dict[str, Role],
    b1: Scalar = BASELINE.beta1,
    b2: Scalar = BASELINE.beta2,
    nesterov: bool = True,
    block_size: BlockSize | None = None,
    grafting: Literal["adam", "sgd"] = "adam",
    grafting_eps: Scalar = 1e-8,
    **options: Any,
) -> _Directions:
    if block_size is None:
        block_size = block_size_within(list(roles.values()), MAX_STATE_FACTOR)
    hidden = scale_by_shampoo(
        b1=b1,
        b2=b2,
        nesterov=nesterov,
        block_size=block_size,
        grafting=grafting,
        grafting_eps=grafting_eps,
        **options,
    )
    rest = scale_by_graft(b1=b1, b2=b2, eps=grafting_eps, nesterov=nesterov, method=grafting)
    return _Directions(hidden=hidden, rest=rest)


def _matrix_chain(
    roles: dict[str, Role],
    *,
    directions: Callable[..., _Directions],
    steps: Scalar,
    learning_rate: LearningRate,
    weight_decay: Scalar,
    weight_decay_mask: DecayMask,
    warmup_factor: Scalar,
    grad_clip: Scalar | None,
    **options: Any,
) -> optax.GradientTransformation:
    """Returns the chain that Muon, SOAP and Shampoo share. `options` go to `directions`."""
    hidden, rest = directions(roles, **options)
    add_weight_decay = add_decayed_weights(weight_decay, weight_decay_mask, roles)
    chain = {
        "clip": clip(grad_clip),
        "direction": on_matrices(matrices=hidden, rest=rest, folds=roles),
        "decay": decay_unless_frozen(add_weight_decay, roles),
    }

    def chain_at(step_size: jax.Array) -> optax.GradientTransformation:
        descend = optax.stateless_with_tree_map(lambda u, _: u * -step_size.astype(u.dtype))
        return named_chain(chain | {"rate": descend})

    warmup_steps, decay_steps = schedule_steps(steps, warmup_factor)
    scheduled = with_schedule(
        chain_at,
        learning_rate=learning_rate,
        default_schedule=warmup_cosine(1, warmup_steps, decay_steps),
        warmup_steps=warmup_steps,
        can_change=isinstance(learning_rate, jax.Array),
    )
    return with_float32_weights(scheduled)
