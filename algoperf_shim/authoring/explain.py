"""Works out, by tracing alone, what a submission would do on a workload."""

import dataclasses
import functools
import re
from typing import Any

import jax
from ml_collections import ConfigDict

from submissions import precision
from submissions.core import Role, Settings
from submissions.core.gradients import Objective
from submissions.core.roles import roles_of
from submissions.core.step import init_state
from submissions.core.trial import Trial
from submissions.optim.matrices import OnMatricesState

from ..errors import ShimError
from ..runner.submission import load_submission
from ..runner.tuning import default_ruleset, trial_points
from ..workloads import example_batch, load_workload


@dataclasses.dataclass(frozen=True)
class Parameter:
    path: str
    shape: tuple[int, ...]
    role: Role
    optimizer: str
    state_bytes: int


@dataclasses.dataclass(frozen=True)
class Explanation:
    title: str
    settings: Settings
    operations: list[precision.Operation]
    parameters: list[Parameter]
    weight_bytes: int
    state_bytes: int  # All of it, with averages and scalers.


def explain(config: ConfigDict) -> Explanation:
    submission = load_submission(config.submission_path)
    config.rng_seed, config.tuning_ruleset = 0, default_ruleset(config, submission)
    point = trial_points(config, submission)[1]
    if submission.definition is None:
        raise ShimError(
            f"{submission.name} has a step of its own. Build it on `Submission` to explain it."
        )
    name, workload = load_workload(config.workload)
    size = config.batch_size or submission.batch_size(name, workload)
    rng = jax.random.PRNGKey(0)
    params, model_state = jax.eval_shape(workload.init_model_fn, rng)
    batch = example_batch(workload, size, config.data_dir)
    trial = Trial(submission.definition, workload, point)
    state = jax.eval_shape(trial.init, params, model_state)
    return Explanation(
        title=f"{submission.name} on {name}, at batch size {size}",
        settings=trial.settings,
        operations=list_operations(Objective(workload, trial.settings), params, batch, model_state),
        parameters=list_parameters(trial, params, submission.name),
        weight_bytes=size_in_bytes(params),
        state_bytes=size_in_bytes(state),
    )


def size_in_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def list_parameters(trial: Trial, params: Any, submission_name: str) -> list[Parameter]:
    """Finds each leaf's share of the state by initialising the optimizer for that leaf alone."""

    @functools.cache
    def state_of(leaf: jax.ShapeDtypeStruct, role: Role) -> Any:
        init = functools.partial(init_state, trial.program, roles=[role])
        return jax.eval_shape(init, trial.numbers, [leaf])["optimizer"]

    found = []
    roles = jax.tree.leaves(roles_of(trial.program.workload, params))
    for (path, leaf), role in zip(jax.tree.leaves_with_path(params), roles, strict=True):
        state = state_of(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), role)
        size = size_in_bytes([x for x in jax.tree.leaves(state) if x.ndim or not leaf.ndim])
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        found.append(Parameter(name, leaf.shape, role, _side_name(state) or submission_name, size))
    return found


def _side_name(state: Any) -> str:
    """If `by_role` splits the parameters: the name in the state of the leaf's side."""
    splits = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, OnMatricesState))
    sides = [tuple(node) for node in splits if isinstance(node, OnMatricesState)]
    states = jax.tree.leaves(sides, is_leaf=lambda node: hasattr(node, "_fields"))
    return re.sub("^ScaleBy|State$", "", type(states[0]).__name__).lower() if states else ""


def list_operations(
    objective: Objective, params: Any, batch: Any, model_state: Any
) -> list[precision.Operation]:
    """Those of the model and those of the loss. Shapes can stand in for the arrays."""
    found: list[precision.Operation] = []

    def trace(params: Any, batch: Any, model_state: Any) -> None:
        arguments = (params, batch, model_state, jax.random.PRNGKey(0))
        found.extend(precision.explain(objective.forward, objective.settings.precision)(*arguments))
        in_loss = precision.explain(objective.loss, "float32")(
            objective.forward(*arguments)[0], batch
        )
        found.extend(dataclasses.replace(op, reason="it is part of the loss") for op in in_loss)

    jax.eval_shape(trace, params, batch, model_state)
    return found
