"""Works out, by tracing alone, what a submission would do on a workload."""

import dataclasses
from typing import Any

import jax
from ml_collections import ConfigDict

from submissions import precision
from submissions.core import Settings
from submissions.core.gradients import Objective

from ..errors import ShimError
from ..runner.submission import load_submission
from ..runner.tuning import default_ruleset, trial_points
from ..workloads import example_batch, load_workload


@dataclasses.dataclass(frozen=True)
class Explanation:
    title: str
    settings: Settings
    operations: list[precision.Operation]


def explain(config: ConfigDict) -> Explanation:
    submission = load_submission(config.submission_path)
    config.rng_seed, config.tuning_ruleset = 0, default_ruleset(config, submission)
    settings = submission.check(trial_points(config, submission)[1], submission.name)
    if settings is None:
        raise ShimError(
            f"{submission.name} has a step of its own. Build it on `Submission` to explain it."
        )
    name, workload = load_workload(config.workload)
    size = config.batch_size or submission.batch_size(name, workload)
    rng = jax.random.PRNGKey(0)
    params, model_state = jax.eval_shape(workload.init_model_fn, rng)
    batch = example_batch(workload, size, config.data_dir)
    operations = list_operations(Objective(workload, settings), params, batch, model_state)
    return Explanation(f"{submission.name} on {name}, at batch size {size}", settings, operations)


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
