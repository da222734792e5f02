"""Says which modules of `features/` a trial needs. Each is imported only when it is on."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import jax

from ..optim.trees import is_half
from .hyperparameters import HyperparameterError

if TYPE_CHECKING:
    from .settings import Settings
    from .step import Gradient, Metrics, TrainState
    from .step_config import StepConfig
    from .submission import Submission
    from .workload import Params

    GradientFn: TypeAlias = Callable[..., Gradient]  # Like `step.mean_loss_gradient`.
    UpdateFn: TypeAlias = Callable[[TrainState, Params], tuple[TrainState, Params]]


class StepFeature:
    """The places at which a feature can wrap the step. Here each leaves it as it is."""

    def initial_state(self, config: StepConfig, params: Params) -> TrainState:
        """Returns the keys that the feature adds to the state."""
        return {}

    def wrap_gradient(self, inner: GradientFn, config: StepConfig, state: TrainState) -> GradientFn:
        """Wraps the forward and backward pass."""
        return inner

    def wrap_update(self, inner: UpdateFn, config: StepConfig) -> UpdateFn:
        """Wraps the optimizer's update. A skipped step discards its result."""
        return inner

    def after_step(
        self,
        config: StepConfig,
        state: TrainState,
        metrics: Metrics,
        gradient: Gradient,
        grad_norm: jax.Array,
    ) -> tuple[TrainState, Metrics]:
        """Runs after every step, even a skipped one."""
        return state, metrics


def modules_for(
    settings: Settings, submission: Submission[Any] | None = None, params: Params | None = None
) -> list[str]:
    """Returns the names of the features that are on."""
    has_average = settings.weight_average != "none"
    is_sharded = settings.sharding != "replicated"
    decays_by_role = settings.weight_decay_mask in ("by_role", "hidden")
    is_on = {
        "mixed_precision": settings.precision != "float32" or settings.loss_scale is not None,
        "accumulation": settings.grad_accumulation_steps > 1,
        "ghost_batch_norm": settings.norm_batch_size > 0,
        "averaging": has_average,
        "evaluation": has_average or (submission and submission.eval_params),
        "half_precision_weights": any(map(is_half, jax.tree.leaves(params))),
        "sharded_layout": is_sharded,
        "roles": is_sharded or settings.roles is not None or decays_by_role,
        "echo": settings.echo_limit > 0,
        "diagnostics": settings.diagnostics_period or (submission and submission.metrics),
    }
    return [name for name, on in is_on.items() if on]


def step_features(settings: Settings, params: Params) -> list[StepFeature]:
    """Returns the features that wrap the step, from the innermost to the outermost."""
    names, features = modules_for(settings, params=params), list[StepFeature]()
    if "mixed_precision" in names:
        from .features.mixed_precision import MixedPrecision

        features.append(MixedPrecision())
    if "accumulation" in names:
        from .features.accumulation import GradientAccumulation

        features.append(GradientAccumulation())
    if "averaging" in names:
        from .features.averaging import WeightAverage

        features.append(WeightAverage())
    if "half_precision_weights" in names:
        from .features.half_precision_weights import KahanCompensation

        features.append(KahanCompensation())
    return features


def is_present(name: str, folder: str = "features") -> bool:
    """Returns whether a module is there. An exported entry has only those that it uses."""
    package = f"{__package__}.{folder}"
    return all(importlib.util.find_spec(module) for module in (package, f"{package}.{name}"))


def require(*names: str) -> None:
    """Raises `HyperparameterError` if an exported entry lacks one of these features."""
    if missing := [name for name in names if not is_present(name)]:
        raise HyperparameterError(
            f"This entry was exported without core/features/{missing[0]}.py, which this trial "
            "needs. Export it again with the same hyperparameters, as in `algoperf-shim export "
            "FILE --hparam KEY=VALUE`, or run the file that it was exported from."
        )
