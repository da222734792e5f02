"""Authoring: the hyperparameters that every submission has, and those that families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from ..optim.adam import BASELINE
from ..optim.chains import DecayMask
from ..precision import MODES, LossScale
from ..precision.loss_scale import parse_loss_scale
from ..precision.policy import mode_name
from .fields import HyperparameterError, setting
from .roles import RoleOverrides, parse_overrides

ScheduleName = Literal["cosine", "linear", "quadratic", "constant", "wsd", "inverse"]
AverageName = Literal["none", "ema", "growing", "window"]
ShardingName = Literal["replicated", "optimizer_state", "full"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the shared step reads. An algorithm subclasses it to add fields and change defaults."""

    # Keys that published search spaces carry and that have no effect here, each with the reason.
    IGNORED: ClassVar[dict[str, str]] = {
        "aux_dropout_rate": "the benchmark retired it; dropout_rate sets every dropout layer",
    }

    # What the self-tuning ruleset runs with, where that is not the default of a missing key.
    SELF_TUNING: ClassVar[dict[str, object]] = {"finish_by_clock": True}

    learning_rate: float = setting(1e-3, "The peak learning rate.", at_least=0)
    schedule: ScheduleName = setting(
        "cosine",
        "How the rate falls after the warm-up. With wsd it holds its peak, then falls linearly. "
        "With inverse it falls to an eighth, and goes on falling after the horizon.",
    )
    warmup_factor: float = setting(
        0.02, "The warm-up's length, as a share of the horizon.", at_least=0
    )
    warmup_steps: int | None = setting(
        None, "The warm-up's length in steps, in place of warmup_factor.", at_least=0, traced=True
    )
    step_hint_factor: float = setting(
        1.0, "The horizon as a multiple of the workload's step_hint.", above=0
    )
    decay_steps_factor: float = setting(
        1.0,
        "The share of the steps after the warm-up that the decay takes. wsd ignores it.",
        above=0,
    )
    cooldown_factor: float = setting(
        0.2, "The share of the steps after the warm-up that wsd's decay takes.", above=0, at_most=1
    )
    end_factor: float = setting(
        0.0, "The final rate, as a share of the peak.", at_least=0, at_most=1
    )

    finish_by_clock: bool = setting(
        False, "Hurry the schedule if the time budget would end before the horizon."
    )

    weight_decay: float = setting(
        0.0, "The weight decay, which is multiplied by the rate.", at_least=0
    )
    weight_decay_mask: DecayMask = setting(
        "all",
        "Decay every leaf; with matrices, those of rank above 1; with by_role, all but the "
        "biases, norms and vectors; with hidden, only the hidden matrices.",
    )
    roles: RoleOverrides | None = setting(
        None, "A mapping from parameters' paths to the roles that they get.", parse=parse_overrides
    )
    grad_clip: float | None = setting(
        None, "The largest global norm of the gradient. If null, it is not clipped.", above=0
    )
    label_smoothing: float = setting(
        0.0, "The label smoothing, which is passed to the loss.", at_least=0, at_most=1
    )
    norm_batch_size: int = setting(
        0, "The most examples that batch norm sees at once, or 0 for all.", at_least=0
    )
    dropout_rate: float | None = setting(
        None,
        "The model's dropout rate. If null, the model keeps its own default.",
        at_least=0,
        below=1,
    )
    max_consecutive_skips: int = setting(
        100, "The trial ends after this many bad steps in a row.", at_least=1, traced=True
    )

    log_period: int | None = setting(
        None,
        "Log every so many steps. If null, log the first 100 steps and then every 500th.",
        at_least=1,
    )
    diagnostics_period: int | None = setting(
        None,
        "Log the norms of each parameter, its gradient and its update every so many steps.",
        at_least=1,
    )

    grad_accumulation_steps: int = setting(
        1, "Take each batch in this many parts, to save memory.", at_least=1
    )

    echo_limit: int = setting(
        0,
        "While the loader lags, take up to so many steps on earlier examples for each fresh batch.",
        at_least=0,
        at_most=100,
    )
    echo_buffer: int | None = setting(
        None,
        "The most batches whose examples are kept for repeats. If null, free memory decides.",
        at_least=1,
    )
    echo_worth: float = setting(
        0.5, "How far a repeat advances the schedule, in steps.", at_least=0, at_most=1
    )
    echo_rate_power: float = setting(
        0.0, "The rate is multiplied by this power of the fresh steps' share.", at_least=0
    )

    sharding: ShardingName = setting(
        "replicated",
        "What the devices divide among them. With full, that is the state and the weights.",
    )

    weight_average: AverageName = setting("none", "Evaluate an average of recent weights.")
    average_span_factor: float = setting(
        0.01,
        "The share of the horizon that the average spans, or with growing, of the steps so far.",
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
        f"The precision of matmuls and convolutions: {', '.join(MODES)}.",
        parse=mode_name,
    )
    loss_scale: LossScale | None = setting(
        None,
        '"dynamic", a number or a mapping. If null, only float16 gets a scale, a dynamic one.',
        parse=lambda value: None if value is None else parse_loss_scale(value),
    )
    fp8_scaling: Literal["current", "delayed"] = setting(
        "current",
        "Scale each fp8 tensor by its own largest magnitude, or by that of earlier steps.",
    )
    fp8_amax_history: int = setting(
        16, "How many steps delayed fp8 scaling looks back.", at_least=1, at_most=4096
    )
    fp8_margin: int = setting(
        0, "The headroom of delayed fp8 scaling, in powers of two.", at_least=0, at_most=16
    )
    fp8_update_interval: int = setting(
        1,
        "Delayed fp8 scaling changes its scales every so many steps.",
        at_least=1,
        at_most=1_000_000,
    )

    def for_horizon(self, horizon: int) -> Self:
        """Subclasses fill in here whatever follows from the number of steps in the schedule."""
        return self

    def for_start(self, is_trained: Callable[[], bool]) -> Self:
        """Subclasses fill in here whatever follows from whether the first weights are trained."""
        return self

    @classmethod
    def _check_given(cls, values: Mapping[str, object]) -> None:
        """Like `check`, for a contradiction that depends on whether a default was spelled out."""

    def check(self) -> None:
        """Raises `HyperparameterError` if fields contradict each other. Subclasses extend it."""
        if self.average_decay is not None and self.weight_average != "ema":
            raise HyperparameterError(
                'average_decay needs "weight_average": "ema". Add that, or remove it.'
            )


@dataclass(frozen=True, kw_only=True)
class AdamSettings(Settings):
    """Two moments. The defaults are those of the benchmark's self-tuning NAdamW baseline."""

    SELF_TUNING: ClassVar[dict[str, object]] = {**Settings.SELF_TUNING, "dropout_rate": 0.1}

    learning_rate: float = BASELINE.learning_rate
    weight_decay: float = BASELINE.weight_decay
    beta1: float = setting(
        BASELINE.beta1, "Decay of the gradient's average.", at_least=0, below=1, search=True
    )
    beta2: float = setting(
        BASELINE.beta2, "Decay of the squared gradient's average.", at_least=0, below=1, search=True
    )
    epsilon: float = setting(1e-8, "Added to the denominator.", above=0)


@dataclass(frozen=True, kw_only=True)
class MomentumSettings(Settings):
    """SGD with momentum, on the benchmark's linear schedule."""

    IGNORED: ClassVar[dict[str, str]] = {
        **Settings.IGNORED,
        "beta2": "this algorithm keeps no second moment",
    }

    learning_rate: float = 0.1
    schedule: ScheduleName = "linear"
    warmup_factor: float = 0.05
    decay_steps_factor: float = 0.9
    end_factor: float = 0.01
    weight_decay: float = 1e-5
    beta1: float = setting(0.9, "Decay of the momentum.", at_least=0, below=1, search=True)
