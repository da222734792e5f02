"""The step: all that it needs besides its state and its batch, as one argument for `jax.jit`."""

import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np
import optax

from ..optim.chains import taking_any_extras
from ..optim.dtypes import is_half, refuse_complex
from ..optim.role import Role
from .algorithm import Algorithm, Context
from .fields import fields_of
from .layout import Layout, PeriodicWork, StepSpread, layout_of
from .resolving import trial_settings
from .roles import roles_of
from .schedule import Timeline, timeline_of
from .settings import Settings
from .workload import Hyperparameters, Params, Workload

_FOR_THE_WORKLOAD = ("dropout_rate", "label_smoothing")


@dataclasses.dataclass(frozen=True, eq=False)
class StepConfig:
    """An algorithm on a workload, with one trial's settings. Make one with `create`.

    It is a pytree with a single leaf, the vector `traced_values`. All else is static, so trials
    that differ only in those values share one compile. Its fields are internal.
    """

    traced_values: jax.Array  # The settings in `traced_names`, and then the timeline.
    traced_names: tuple[str, ...]
    static_settings: Settings  # Each traced field is zero here.
    algorithm: Algorithm[Any]
    workload: Workload
    layout: Layout
    roles: tuple[Role, ...]  # In the order of the parameters' leaves.
    checks_update: bool  # Whether the step looks for new weights that are not finite.
    plain_horizon: int | None  # Set unless the algorithm takes traced numbers.
    periodic_work: PeriodicWork = "branch"

    @classmethod
    def create(
        cls,
        submission: Algorithm[Any],
        workload: Workload,
        params: Params,
        hyperparameters: Hyperparameters = None,
    ) -> "StepConfig":
        """Checks the hyperparameters as `init_optimizer_state` does. `None` means self-tuning."""
        settings = trial_settings(submission, workload, hyperparameters)
        return configure(submission, workload, settings, layout_of(settings.sharding, params))

    @property
    def settings(self) -> Settings:
        """The trial's settings. Inside a step, the fields in `traced_names` are traced scalars."""
        values = dict(zip(self.traced_names, self._scalars(), strict=False))
        return dataclasses.replace(self.static_settings, **values)

    @property
    def timeline(self) -> Timeline:
        return Timeline(*self._scalars()[len(self.traced_names) :])

    @property
    def grad_clip(self) -> float | None:
        """The norm to which the step clips the gradient."""
        return None if self.algorithm.clips else self.settings.grad_clip

    def new_spread(self) -> StepSpread:
        return StepSpread(self.layout, self.periodic_work)

    def optimizer(
        self,
        rate: jax.Array,
        step: jax.Array,
        spread: StepSpread,
        rng: jax.Array,
        loss: jax.Array,
        grad_norm: jax.Array,
    ) -> optax.GradientTransformation:
        """Builds the algorithm's transformation for one step."""
        settings, roles = self.settings, jax.tree.unflatten(self.layout.structure, self.roles)
        horizon = self.plain_horizon or self.timeline.horizon
        rng = jax.random.fold_in(rng, 2**31 - 1)  # Far from the numbers that a model folds in.
        context = Context(rate, step, horizon, roles, spread, rng, loss, grad_norm, settings)
        return taking_any_extras(self.algorithm.build(settings, context))

    def with_periodic_work(self, periodic_work: PeriodicWork) -> Self:
        return dataclasses.replace(self, periodic_work=periodic_work)

    def _scalars(self) -> list[Any]:
        """They stand in for the floats that `Settings` and `Timeline` declare."""
        return list(self.traced_values)


jax.tree_util.register_dataclass(
    StepConfig,
    data_fields=["traced_values"],
    meta_fields=[field.name for field in dataclasses.fields(StepConfig)[1:]],
)


def configure(
    algorithm: Algorithm[Any], workload: Workload, settings: Settings, layout: Layout
) -> StepConfig:
    """The traced settings go into one vector, since each argument of a jit costs dispatch time.

    A setting is traced only if the code that gets it has declared that it can take that.
    """
    timeline, params = timeline_of(settings, workload), layout.abstract_params
    refuse_complex(params, "the step")
    static = () if getattr(workload, "traces_rates", False) else _FOR_THE_WORKLOAD
    # Trials compile alike if they differ in whether they clip, in how they spell the warm-up,
    # in how much they echo, or in what they log.
    settings = dataclasses.replace(
        settings,
        grad_clip=settings.grad_clip or math.inf,
        warmup_steps=int(timeline.warmup),
        echo_limit=min(settings.echo_limit, 1),
        echo_buffer=1,
        log_period=None,
        diagnostics_period=None,
    )
    traced = {
        name: getattr(settings, name)
        for name, field in fields_of(type(settings)).items()
        if algorithm.traced and field.traced and name not in static
        if getattr(settings, name) is not None
    }
    zeros: dict[str, Any] = dict.fromkeys(traced, 0)
    roles = tuple(jax.tree.leaves(roles_of(workload, params, settings.roles or ())))
    with jax.ensure_compile_time_eval():  # A config may outlive the trace that it was made in.
        values = jax.device_put(np.array([*traced.values(), *timeline], np.float32))
    return StepConfig(
        traced_values=values,
        traced_names=tuple(traced),
        static_settings=dataclasses.replace(settings, **zeros),
        algorithm=algorithm,
        workload=workload,
        layout=layout,
        roles=roles,
        plain_horizon=None if algorithm.traced else int(timeline.horizon),
        checks_update=not algorithm.finite_updates or _may_overflow(settings, params),
    )


def _may_overflow(settings: Settings, params: Params) -> bool:
    """Any optimizer can overflow at an absurd rate, in 16 bits, or if the decay overshoots."""
    rate, decay = settings.learning_rate, settings.weight_decay
    return rate > 1e3 or rate * decay > 2 or any(map(is_half, jax.tree.leaves(params)))
