"""Works out, by tracing alone, what a submission would do on a workload."""

import dataclasses
import functools
import re

import jax

from submissions import precision
from submissions.core import Role, Settings, StepConfig, init_state
from submissions.core.features.output_layers import first_settings, output_layers, trace_of
from submissions.core.features.roles import roles_of, traced_heads
from submissions.core.layout import layout_of
from submissions.core.settings import resolve_settings
from submissions.core.step_config import configure
from submissions.core.workload import Batch, ModelState, Objective, Params, objective_of
from submissions.optim.matrices import OnMatricesState
from submissions.optim.paths import named_leaves

from ..errors import ShimError
from ..runner.plan.job import check_batch_size
from ..runner.plan.loading import load_submission, load_workload
from ..runner.plan.options import Options
from ..runner.plan.tuning import default_ruleset, trial_configurations
from ..workloads import example_batch


@dataclasses.dataclass(frozen=True)
class Parameter:
    """This describes how the optimizer treats one parameter."""

    path: str
    shape: tuple[int, ...]
    role: Role
    optimizer: str
    state_bytes: int


@dataclasses.dataclass(frozen=True)
class Explanation:
    """An explanation holds a submission's settings, precision and state on one workload."""

    title: str
    settings: Settings
    operations: list[precision.Operation]
    parameters: list[Parameter]
    weight_bytes: int
    state_bytes: int  # All of it, with averages and scalers.


def explain(config: Options) -> Explanation:
    """Returns what a submission would do in its first trial, from a trace alone."""
    submission = load_submission(config.submission_path)
    config.rng_seed = 0
    config.tuning_ruleset = config.tuning_ruleset or default_ruleset(config, submission)
    configuration = trial_configurations(config, submission)[1]
    if submission.definition is None:
        raise ShimError(
            f"{submission.name} has a step of its own. Build it on `Submission` to explain it."
        )
    name, workload = load_workload(config.workload)
    size = config.batch_size or submission.batch_size(name, workload)
    check_batch_size(size, workload)
    rng = jax.random.PRNGKey(0)
    params, model_state = jax.eval_shape(workload.init_model_fn, rng)
    batch = example_batch(workload, size, config.data_dir)
    cls = submission.definition.settings
    given = resolve_settings(cls, configuration, workload, params)
    settings = first_settings(cls, configuration, workload, params, model_state, batch)
    layout = layout_of("replicated", params)
    objective = objective_of(workload, settings)
    # These are the settings' roles, with reasons that name the trace and not an override.
    heads = output_layers(trace_of(objective, params, batch, model_state), params, batch)
    find_heads = None if heads is None else traced_heads(heads)
    roles = tuple(jax.tree.leaves(roles_of(workload, params, given.roles or (), find_heads)))
    step_config = configure(submission.definition, workload, settings, layout)
    step_config = dataclasses.replace(step_config, roles=roles)
    return Explanation(
        title=f"{submission.name} on {name}, at batch size {size}",
        settings=settings,
        operations=list_operations(objective, settings.precision, params, batch, model_state),
        parameters=list_parameters(step_config, params, submission.name),
        weight_bytes=size_in_bytes(params),
        state_bytes=size_in_bytes(jax.eval_shape(init_state, step_config, params)),
    )


def size_in_bytes(tree: object) -> int:
    """Returns the bytes of all arrays in a tree."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def list_parameters(config: StepConfig, params: Params, submission_name: str) -> list[Parameter]:
    """Describes each parameter, and sizes its state by initialising the optimizer for it alone."""

    @functools.cache
    def state_of(leaf: jax.ShapeDtypeStruct, role: Role) -> object:
        alone = dataclasses.replace(config, layout=layout_of("replicated", [leaf]), roles=(role,))
        return jax.eval_shape(init_state, alone, [leaf])["optimizer"]

    found = []
    for named, role in zip(named_leaves(params), config.roles or (), strict=True):
        leaf = named.value
        state = state_of(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), role)
        size = size_in_bytes([x for x in jax.tree.leaves(state) if x.ndim or not leaf.ndim])
        optimizer = _side_name(state) or submission_name
        found.append(Parameter(named.path, leaf.shape, role, optimizer, size))
    return found


def _side_name(state: object) -> str:
    """Returns the name of the optimizer that `by_role` gives a leaf, from its state's type."""

    def is_named(node: object) -> bool:
        return hasattr(node, "_fields")

    splits = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, OnMatricesState))
    sides = [tuple(node) for node in splits if isinstance(node, OnMatricesState)]
    states = jax.tree.leaves(sides, is_leaf=is_named)
    return re.sub("^ScaleBy|State$", "", type(states[0]).__name__).lower() if states else ""


def list_operations(
    objective: Objective, mode: str, params: Params, batch: Batch, model_state: ModelState
) -> list[precision.Operation]:
    """Returns the matmuls and convolutions of the model and the loss, with their precision.

    Shapes can stand in for the arrays.
    """
    found: list[precision.Operation] = []

    def trace(params: Params, batch: Batch, model_state: ModelState) -> None:
        arguments = (params, batch, model_state, jax.random.PRNGKey(0))
        found.extend(precision.explain(objective.forward, mode)(*arguments))
        in_loss = precision.explain(objective.loss, "float32")(
            objective.forward(*arguments)[0], batch
        )
        found.extend(dataclasses.replace(op, reason="it is part of the loss") for op in in_loss)

    jax.eval_shape(trace, params, batch, model_state)
    return found
