"""The step: all that it needs besides its state and its batch, as one argument for `jax.jit`."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, Self

import jax
import numpy as np
import optax

from .algorithm import Algorithm, Context
from .fields import fields_of
from .hyperparameters import read_settings
from .layout import Layout, PeriodicWork, StepSpread, layout_of
from .roles import Role, roles_of
from .schedule import Timeline, horizon_of, timeline_of
from .settings import Settings
from .workload import Hyperparameters, Params, Workload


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
    def grad_clip(self) -> float:
        """The largest gradient norm, which is infinite if the trial does not clip."""
        limit = self.settings.grad_clip
        return math.inf if limit is None else limit

    def new_spread(self) -> StepSpread:
        return StepSpread(self.layout, self.periodic_work)

    def optimizer(
        self, rate: jax.Array, step: jax.Array, spread: StepSpread
    ) -> optax.GradientTransformation:
        """Builds the algorithm's transformation for one step."""
        settings, roles = self.settings, jax.tree.unflatten(self.layout.structure, self.roles)
        context = Context(rate, step, self.timeline.horizon, roles, spread, settings)
        return self.algorithm.transformation(settings, context)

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


def trial_settings(
    algorithm: Algorithm[Any], workload: Workload, hyperparameters: Hyperparameters
) -> Settings:
    """Returns the checked settings, with all that follows from the horizon filled in."""
    given = read_settings(algorithm.settings, hyperparameters)
    return given.for_horizon(horizon_of(given, workload))


def configure(
    algorithm: Algorithm[Any],
    workload: Workload,
    settings: Settings,
    layout: Layout,
    static: Collection[str] = (),
) -> StepConfig:
    """Moves the traced settings, but for those in `static`, into one vector.

    One vector is used because each argument of a jitted function costs dispatch time.
    """
    timeline = timeline_of(settings, workload)
    # Trials that differ in whether they clip, or in how they spell the warm-up, compile alike.
    settings = dataclasses.replace(
        settings, grad_clip=settings.grad_clip or math.inf, warmup_steps=int(timeline.warmup)
    )
    traced = {
        name: getattr(settings, name)
        for name, field in fields_of(type(settings)).items()
        if field.traced and name not in static and getattr(settings, name) is not None
    }
    zeros: dict[str, Any] = dict.fromkeys(traced, 0)
    with jax.ensure_compile_time_eval():  # A config may outlive the trace that it was made in.
        values = jax.device_put(np.array([*traced.values(), *timeline], np.float32))
    return StepConfig(
        traced_values=values,
        traced_names=tuple(traced),
        static_settings=dataclasses.replace(settings, **zeros),
        algorithm=algorithm,
        workload=workload,
        layout=layout,
        roles=tuple(jax.tree.leaves(roles_of(workload, layout.abstract_params))),
    )
