"""What a step needs besides its state and its batch, and what it tells an algorithm's `build`."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..optim.chains import add_decayed_weights, with_named_extra_args
from ..optim.trees import as_float, is_half, refuse_complex, widened, zero_count
from . import optional
from .hyperparameters import fields_of
from .layout import Layout, layout_of
from .schedule import Phases, phases_of
from .settings import Settings, resolve_settings
from .workload import Hyperparameters, Objective, Params, Workload, objective_of

if TYPE_CHECKING:
    from ..optim.role import Role, Roles
    from .features.matrix_work import MatrixWork, PeriodicWork
    from .submission import Submission


class _RolesNeeded(Exception):
    """`build` has asked for the parameters' roles before they were found."""


@dataclasses.dataclass(frozen=True)
class Context:
    """Describes the step being taken to `build`, which runs inside the compiled step.

    Attributes:
        learning_rate: This step's, with the schedule applied.
        step: The number of updates applied so far. Skipped steps do not count.
        horizon: The total steps of the schedule.
        rng: A random key that is new at each step, and is not the one that the model gets.
        loss: The batch's mean loss.
        grad_norm: The gradient's global norm, before it is clipped.
    """

    learning_rate: jax.Array
    step: jax.Array
    horizon: float
    rng: jax.Array
    loss: jax.Array
    grad_norm: jax.Array
    _settings: Settings
    _roles: Roles | None
    _matrix_work: MatrixWork | None

    @property
    def roles(self) -> Roles:
        """A tree like the parameters, with each one's `Role`."""
        if self._roles is None:
            raise _RolesNeeded
        return self._roles

    @property
    def spread(self) -> MatrixWork:
        """Pass it to a matrix transformation as `spread=`, to shard its work over the devices."""
        if self._matrix_work is None:
            raise _RolesNeeded
        return self._matrix_work

    def add_weight_decay(self) -> optax.GradientTransformation:
        """Adds `weight_decay * p` to the leaves that `weight_decay_mask` selects."""
        mask = self._settings.weight_decay_mask
        roles = self.roles if mask in ("by_role", "hidden") else None
        return add_decayed_weights(self._settings.weight_decay, mask, roles)

    def descend(self, *direction: optax.GradientTransformation) -> optax.GradientTransformation:
        """Chains a direction, decoupled weight decay, and minus the learning rate."""
        direction = tuple(map(with_named_extra_args, direction))
        return optax.chain(*direction, self.add_weight_decay(), optax.scale(-self.learning_rate))

    def by_role(
        self, hidden: optax.GradientTransformation, rest: optax.GradientTransformation
    ) -> optax.GradientTransformation:
        """Applies `hidden` to the hidden matrices, as (fan-in, fan-out), and `rest` to all else."""
        roles = self.roles
        from ..optim.matrices import on_matrices

        return on_matrices(hidden, rest, roles)


@dataclasses.dataclass(frozen=True, eq=False)
class StepConfig:
    """An algorithm on a workload, with one trial's settings. Make one with `create`.

    It is a pytree with a single leaf, the vector `traced_values`. All else is static, so trials
    that differ only in those values share one compile. Its fields are internal.
    """

    traced_values: jax.Array  # The settings in `traced_names`, and then the `Phases`.
    traced_names: tuple[str, ...]
    static_settings: Settings  # Each traced field is zero here.
    static_total_steps: int | None  # Set unless the submission takes traced numbers.
    submission: Submission[Any]
    workload: Workload
    layout: Layout
    checks_update: bool  # Whether the step looks for new weights that are not finite.
    roles: tuple[Role, ...] | None = None  # For each parameter, if anything reads them.
    periodic_work: PeriodicWork = "branch"

    @classmethod
    def create(
        cls,
        submission: Submission[Any],
        workload: Workload,
        params: Params,
        hyperparameters: Hyperparameters = None,
    ) -> StepConfig:
        """Checks the hyperparameters as `init_optimizer_state` does. `None` means self-tuning."""
        settings = resolve_settings(submission.settings, hyperparameters, workload, params)
        return configure(submission, workload, settings, layout_of(settings.sharding, params))

    @property
    def settings(self) -> Settings:
        """The trial's settings. Inside a step, the fields in `traced_names` are traced scalars."""
        values: dict[str, Any] = dict(zip(self.traced_names, self.traced_values, strict=False))
        return dataclasses.replace(self.static_settings, **values)

    @property
    def phases(self) -> Phases:
        """The lengths of the schedule's phases."""
        return Phases(*self.traced_values[len(self.traced_names) :])  # type: ignore[arg-type]

    @property
    def grad_clip(self) -> float:
        """The norm to which the step clips the gradient. It may be infinite."""
        limit = self.settings.grad_clip
        return math.inf if limit is None or self.submission.clips else limit

    @property
    def features(self) -> list[optional.StepFeature]:
        """The optional features that wrap the step."""
        return optional.step_features(self.static_settings, self.layout.abstract_params)

    @property
    def objective(self) -> Objective:
        """The model and the loss."""
        return objective_of(self.workload, self.settings)

    @property
    def evaluates_other_weights(self) -> bool:
        """Whether the runner evaluates other weights than those that train."""
        has_average = self.static_settings.weight_average != "none"
        return has_average or self.submission.eval_params is not None

    def with_periodic_work(self, periodic_work: PeriodicWork) -> StepConfig:
        """Returns the config of a step that treats periodic work in another way."""
        return dataclasses.replace(self, periodic_work=periodic_work)

    def new_matrix_work(self) -> MatrixWork | None:
        """Returns `Context.spread` for one trace of the step."""
        if self.roles is None:
            return None
        from .features.matrix_work import MatrixWork

        return MatrixWork(self.layout, self.periodic_work)

    def optimizer(
        self,
        *,
        learning_rate: jax.Array,
        step: jax.Array,
        rng: jax.Array,
        loss: jax.Array,
        grad_norm: jax.Array,
        matrix_work: MatrixWork | None,
    ) -> optax.GradientTransformation:
        """Builds the algorithm's transformation for one step."""
        settings = self.settings
        context = Context(
            learning_rate=learning_rate,
            step=step,
            horizon=self.static_total_steps or self.phases.total,
            rng=jax.random.fold_in(rng, 2**31 - 1),  # Far from the numbers that a model folds in.
            loss=loss,
            grad_norm=grad_norm,
            _settings=settings,
            _roles=self.roles and jax.tree.unflatten(self.layout.structure, self.roles),
            _matrix_work=matrix_work,
        )
        return with_named_extra_args(self.submission.build(settings, context))


jax.tree_util.register_dataclass(
    StepConfig,
    data_fields=["traced_values"],
    meta_fields=[field.name for field in dataclasses.fields(StepConfig)[1:]],
)


def configure(
    submission: Submission[Any], workload: Workload, settings: Settings, layout: Layout
) -> StepConfig:
    """Returns the config for settings that are resolved."""
    phases, params = phases_of(settings, workload), layout.abstract_params
    refuse_complex(params, "the step")
    features = optional.modules_for(settings, submission, params)
    optional.require(*features)
    # Trials compile alike if they differ in whether they clip, in how they spell the warm-up,
    # in how much they echo, or in what they log.
    settings = dataclasses.replace(
        settings,
        grad_clip=settings.grad_clip or math.inf,
        warmup_steps=int(phases.warmup),
        echo_limit=0,
        echo_buffer=None,
        log_period=None,
        diagnostics_period=None,
    )
    # A setting is traced only if the code that gets it has declared that it can take a tracer.
    static = () if getattr(workload, "traces_rates", False) else ("dropout_rate", "label_smoothing")
    traced = {
        name: getattr(settings, name)
        for name, field in fields_of(type(settings)).items()
        if submission.traced and field.traced and name not in static
        if getattr(settings, name) is not None
    }
    # They go into one vector, since each argument of a jit costs dispatch time.
    with jax.ensure_compile_time_eval():  # A config may outlive the trace that it was made in.
        traced_values = jax.device_put(np.array([*traced.values(), *phases], np.float32))
    zeros: dict[str, Any] = dict.fromkeys(traced, 0)
    config = StepConfig(
        traced_values=traced_values,
        traced_names=tuple(traced),
        static_settings=dataclasses.replace(settings, **zeros),
        static_total_steps=None if submission.traced else int(phases.total),
        submission=submission,
        workload=workload,
        layout=layout,
        checks_update=not submission.finite_updates or _may_overflow(settings, params),
    )
    if "roles" not in features and not _reads_roles(config):
        return config
    optional.require("roles")
    from .features.roles import roles_of

    roles = roles_of(workload, params, settings.roles or ())
    return dataclasses.replace(config, roles=tuple(jax.tree.leaves(roles)))


def _may_overflow(settings: Settings, params: Params) -> bool:
    """Any optimizer can overflow at a huge learning rate, in 16 bits or by its weight decay."""
    is_huge = settings.learning_rate > 1e3 or settings.learning_rate * settings.weight_decay > 2
    return is_huge or any(map(is_half, jax.tree.leaves(params)))


def _reads_roles(config: StepConfig) -> bool:
    """Traces one update, to learn whether the algorithm asks its `Context` for roles."""

    def loss_at(params: Params, obj_fn: object = None, **_: object) -> jax.Array:
        return sum((as_float(jnp.sum(x)) for x in jax.tree.leaves(params)), as_float(0))

    def update_once(config: StepConfig, params: Params) -> None:
        one, params = as_float(1), widened(params)
        optimizer = config.optimizer(
            learning_rate=one,
            step=zero_count(),
            rng=jax.random.PRNGKey(0),
            loss=one,
            grad_norm=one,
            matrix_work=None,
        )
        extra_args = {"value": one, "grad": params, "value_fn": loss_at, "obj_fn": loss_at}
        optimizer.update(params, optimizer.init(params), params, **extra_args)

    try:
        jax.eval_shape(update_once, config, config.layout.abstract_params)
    except _RolesNeeded:
        return True
    return False
