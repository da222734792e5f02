"""The official architectures made small, and their tuned rivals."""

import json
import math
import statistics

import jax
import pytest

from algoperf_shim import workloads
from algoperf_shim.results.targets import SUITE_FILE
from submissions import sprint
from submissions.core import StepConfig
from submissions.core.workload import objective_of

NAMES = workloads.expanded(["official_small"])


def test_each_case_has_a_target():
    entries = json.loads(SUITE_FILE.read_text())
    for name in NAMES:
        target = statistics.median(entries[name]["validation_by_seed"])
        assert workloads.builtin_class(name).validation_target_value == target


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("name", workloads.GROUPS["official_nine"])
@jax.numpy_dtype_promotion("standard")  # Flax's RNN and the speech models' masks need it.
def test_the_loss_is_a_number_and_the_text_models_tie_their_table(name):
    workload, key = workloads.builtin_class(name)(), jax.random.PRNGKey(0)
    params, state = workload.init_model_fn(key)
    config = StepConfig.create(sprint.SUBMISSION, workload, params)
    objective, batch = objective_of(workload, config.settings), workload.example_batch(4)
    loss = jax.jit(lambda: objective.loss(objective.forward(params, batch, state, key)[0], batch))
    assert math.isfinite(loss()[0])
    if name in ("small_lm", "small_wmt"):
        assert [role.kind for role in config.roles if role.kind in ("embedding", "head")] == [
            "embedding"
        ]
