"""The hyperparameters that every submission has, and how a run fills in those that it decides."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self, TypeVar

from ..optim.chains import DecayMask
from ..optim.trees import PyTree
from . import optional
from .hyperparameters import HyperparameterError, as_mapping, read_settings, setting
from .workload import Hyperparameters, Params, Workload

S = TypeVar("S", bound="Settings")
ScheduleName = Literal["cosine", "linear", "quadratic", "constant", "wsd", "inverse"]
AverageName = Literal["none", "ema", "growing", "window"]
ShardingName = Literal["replicated", "optimizer_state", "full"]
RoleOverrides = tuple[tuple[str, str], ...]  # Pairs of a path and a role. A later one wins.

PRECISION_KEYS = (
    *("precision", "loss_scale"),
    *("fp8_scaling", "fp8_amax_history", "fp8_margin", "fp8_update_interval"),
)


@dataclasses.dataclass(frozen=True)
class RunInfo:
    """What `Settings.resolve` is told about a run. `total_steps` is the length of its schedule."""

    total_steps: int
    _workload: Workload
    _overrides: RoleOverrides | None
    _first_weights: Callable[[], Params]

    @property
    def params(self) -> Params:
        """The first weights. They are mere shapes when a run is only traced."""
        return self._first_weights()

    @functools.cached_property
    def roles(self) -> PyTree:
        """A tree like the parameters, with each one's `Role`."""
        optional.require("roles")
        from .features.roles import roles_of

        return roles_of(self._workload, self.params, self._overrides or ())


def _parse_roles(value: object) -> RoleOverrides | None:
    if value is None:
        return None
    optional.require("roles")
    from .features.roles import parse_overrides

    return parse_overrides(value)


def _parse_precision(value: object) -> str:
    if isinstance(value, str) and value == "float32":
        return value
    optional.require("mixed_precision")
    from ..precision.policy import mode_name

    return mode_name(value)


def _parse_loss_scale(value: object) -> object:
    if value is None:
        return None
    optional.require("mixed_precision")
    from ..precision.loss_scale import parse_loss_scale

    return parse_loss_scale(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What the shared step reads. An algorithm subclasses it to add fields and change defaults."""

    # Hyperparameters that published search spaces carry and that have no effect here, and why.
    IGNORED: ClassVar[dict[str, str]] = {
        "aux_dropout_rate": "the benchmark retired it; dropout_rate sets every dropout layer",
    }
    # What the self-tuning ruleset runs with, where that is not the field's default.
    SELF_TUNING: ClassVar[dict[str, object]] = {"finish_by_clock": True}

    learning_rate: float = setting(1e-3, "The peak learning rate.", at_least=0)
    schedule: ScheduleName = setting("cosine", "How the learning rate falls after the warm-up.")
    warmup_factor: float = setting(
        0.02, "The warm-up's length, as a fraction of the total steps.", at_least=0
    )
    warmup_steps: int | None = setting(
        None, "The warm-up's length in steps, in place of warmup_factor.", at_least=0, traced=True
    )
    step_hint_factor: float = setting(
        1.0, "The total steps, as a multiple of the workload's step_hint.", above=0
    )
    decay_steps_factor: float = setting(
        1.0, "The fraction of the steps after the warm-up that decay. wsd ignores it.", above=0
    )
    cooldown_factor: float = setting(
        0.2, "The fraction of the steps after the warm-up in which wsd decays.", above=0, at_most=1
    )
    end_factor: float = setting(
        0.0, "The final learning rate, as a fraction of the peak.", at_least=0, at_most=1
    )
    finish_by_clock: bool = setting(
        False, "Hurry the schedule if the time budget would end before it does."
    )

    weight_decay: float = setting(
        0.0, "The weight decay, which is multiplied by the learning rate.", at_least=0
    )
    weight_decay_mask: DecayMask = setting(
        "all",
        "Decay every leaf; with matrices, those of rank above 1; with by_role, all but the "
        "biases, norms and vectors; with hidden, only the hidden matrices.",
    )
    roles: RoleOverrides | None = setting(
        None, "A mapping from parameters' paths to the roles that they get.", parse=_parse_roles
    )
    grad_clip: float | None = setting(
        None, "The largest global norm of the gradient. If null, it is not clipped.", above=0
    )
    label_smoothing: float = setting(
        0.0, "The label smoothing, which is passed to the loss.", at_least=0, at_most=1
    )
    dropout_rate: float | None = setting(
        None, "The dropout rate. If null, the model keeps its own.", at_least=0, below=1
    )
    norm_batch_size: int = setting(
        0, "The most examples that batch norm sees at once, or 0 for all.", at_least=0
    )
    grad_accumulation_steps: int = setting(
        1, "Split each batch into this many microbatches, to save memory.", at_least=1
    )
    sharding: ShardingName = setting(
        "replicated", "What the devices divide among them. With full, the state and the weights."
    )

    max_consecutive_skips: int = setting(
        100, "The trial ends after this many skipped steps in a row.", at_least=1, traced=True
    )
    log_period: int | None = setting(
        None, "Steps between logs. If null, the first 100 and every 500th are logged.", at_least=1
    )
    diagnostics_period: int | None = setting(
        None, "Steps between logs of each parameter's weight, gradient and update norm.", at_least=1
    )

    echo_limit: int = setting(
        0, "The most echoed batches per fresh one, while the loader lags.", at_least=0, at_most=100
    )
    echo_buffer: int | None = setting(
        None, "The most batches that are kept for echoing. If null, memory decides.", at_least=1
    )
    echo_worth: float = setting(
        0.75, "How many steps an echoed batch advances the schedule by.", at_least=0, at_most=1
    )

    weight_average: AverageName = setting("none", "Evaluate an average of recent weights.")
    average_span_factor: float = setting(
        0.01,
        "The fraction of the total steps that is averaged, or with growing, of the steps so far.",
        above=0,
    )
    average_decay: float | None = setting(
        None, "The decay of the ema average, in place of average_span_factor.", at_least=0, below=1
    )
    average_snapshots: int = setting(
        4, "How many copies of the weights the window average keeps.", at_least=1, at_most=100
    )

    precision: str = setting(
        "float32",
        "The precision of matmuls and convolutions: float32, bfloat16, float16, fp8_e4m3 or "
        "fp8_hybrid.",
        parse=_parse_precision,
    )
    loss_scale: Any | None = setting(
        None,
        '"dynamic", a number or a mapping. If null, only float16 gets a scale, a dynamic one.',
        parse=_parse_loss_scale,
    )
    fp8_scaling: Literal["current", "delayed"] = setting(
        "current", "Scale each fp8 tensor by its own largest magnitude, or by earlier steps'."
    )
    fp8_amax_history: int = setting(
        16, "How many steps delayed fp8 scaling looks back.", at_least=1, at_most=4096
    )
    fp8_margin: int = setting(
        0, "The headroom of delayed fp8 scaling, in powers of two.", at_least=0, at_most=16
    )
    fp8_update_interval: int = setting(
        1, "Steps between changes of the delayed fp8 scales.", at_least=1, at_most=1_000_000
    )

    def resolve(self, run: RunInfo) -> Self:
        """Returns the settings for one run. A subclass fills in here the fields that are `None`."""
        return self

    def check(self) -> None:
        """Raises `HyperparameterError` if fields contradict each other. Subclasses extend it."""
        if self.average_decay is not None and self.weight_average != "ema":
            raise HyperparameterError(
                'average_decay needs "weight_average": "ema". Add that, or remove it.'
            )

    @classmethod
    def _check_given(cls, values: Mapping[str, object]) -> None:
        """Like `check`, for a contradiction that depends on whether a default was spelled out."""


def total_steps_of(settings: Settings, workload: Workload) -> int:
    """Returns the length of the schedule."""
    return max(int(settings.step_hint_factor * workload.step_hint), 1)


def takes_dropout_rate(workload: Workload) -> bool:
    """Returns whether the workload's `model_fn` has that argument."""
    parameters = inspect.signature(workload.model_fn).parameters.values()
    return any(p.name == "dropout_rate" or p.kind is p.VAR_KEYWORD for p in parameters)


def resolve_settings(
    cls: type[S], hyperparameters: Hyperparameters, workload: Workload, params: Params
) -> S:
    """Checks the hyperparameters, and returns the settings that a trial starts with."""
    given = read_settings(cls, hyperparameters)
    run = RunInfo(total_steps_of(given, workload), workload, given.roles, lambda: params)
    settings = given.resolve(run)
    if settings.dropout_rate is None or takes_dropout_rate(workload):
        return settings
    if (as_mapping(hyperparameters) or {}).get("dropout_rate"):
        raise HyperparameterError(
            f"dropout_rate is {settings.dropout_rate}, but the workload's model_fn has no such "
            "argument. Add the argument there, or remove the hyperparameter."
        )
    return dataclasses.replace(settings, dropout_rate=None)
