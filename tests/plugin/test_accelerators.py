"""The form that the step takes on a GPU, run here on whatever device there is."""

import re

import jax
import numpy as np
import optax
import pytest

from algoperf_shim.runner.plan.loading import builtin_names
from algoperf_shim.runner.trial.compiles import compiles
from submissions import optim
from submissions.core import Settings, Submission
from submissions.core.step_config import StepConfig

from ..full_rank import FullRank, make_batch
from ..support import Run, assert_close, training_part

# For each: its hyperparameters, and the counts of earlier updates at which periodic work is due.
PERIODIC = {
    "kl_soap": (
        {"precondition_frequency": 9, "precondition_warmup_steps": 3},
        [0, 1, 2, 9, 18, 27, 36],
    ),
    "shampoo": ({"precondition_frequency": 9, "start_preconditioning_step": 4}, [3, 8, 17, 26, 35]),
    "soap": ({"precondition_frequency": 9}, [0, 9, 18, 27, 36]),
    "sprint": ({"precondition_frequency": 9, "max_preconditioner_dim": 8}, [*range(20), 26, 35]),
}


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def cuda_text(run):
    traced = run.rest.trace(run.params, run.model_state, make_batch(0), np.zeros(2, np.uint32))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("name", builtin_names())
def test_the_steady_step_has_no_branch_and_no_decomposition(name, accelerator):
    run = Run(
        name, {"precondition_frequency": 50} if name in PERIODIC else {}, FullRank(), make_batch
    )
    if name in PERIODIC:
        assert "stablehlo.case" in cuda_text(run)
        run.train(32 if name == "kl_soap" else 22)  # Past the steps that all update the bases.
    assert not re.search(r"stablehlo\.(case|if|cholesky)|cusolver|callback", cuda_text(run))


def test_sprint_updates_eigenbases_by_kernels_that_a_gpu_batches(accelerator):
    text = cuda_text(Run("sprint", {}, FullRank(), make_batch))
    assert re.search("cholesky|potrf", text) and not re.search("geqrf|orgqr|syev", text)


@pytest.mark.devices
@pytest.mark.parametrize("name", PERIODIC)
@pytest.mark.slow
@pytest.mark.once
def test_leaving_the_branch_out_changes_nothing_through_skips_and_resumes(name, monkeypatch):
    keys, due = PERIODIC[name]
    skipped = (2, 8, 27, 28, 33)  # Some would have been due, and some lie in a steady stretch.

    def batches(step):
        batch = make_batch(step)
        return {**batch, "inputs": batch["inputs"] * (np.nan if step in skipped else 1)}

    expected = Run(name, keys, FullRank(), batches).train(44).snapshot()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    run, branching = Run(name, keys, FullRank(), batches).started(), []
    with compiles() as names:
        for step in range(44):
            count, last = int(np.ravel(run.state["step"])[0]), run.step().rest._monitor._latest
            if last.idle_steps is not None:
                branching.append(count)
            run = run.prepare_for_eval().resumed() if step == 30 else run
    # The model is compiled once, and only the update twice.
    assert [
        sum(part in name for name in names) for part in ("compute_gradients", "apply_gradients")
    ] == [
        1,
        2,
    ]
    # A step branches in vain only after one that was due or skipped, or at a start.
    in_vain = set(branching) - set(due) - {count + 1 for count in due}
    assert set(due) <= set(branching) and len(in_vain) <= len(skipped) + 2
    assert_close(training_part(run.snapshot())[1:], training_part(expected)[1:], atol=1e-5)
    assert run.state["skipped"] == len(skipped)


def test_periodic_work_inside_a_users_own_branch_still_happens(monkeypatch):
    def build(s, context):
        soap = optim.scale_by_soap(basis_interval=3, spread=context.spread)
        return optax.apply_if_finite(context.descend(context.by_role(soap, optax.identity())), 5)

    module = Submission(Settings, build)
    expected = Run(module, {}, FullRank(), make_batch).train(8).params
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_close(Run(module, {}, FullRank(), make_batch).train(8).params, expected, atol=1e-5)


def test_a_config_is_a_pytree_whose_only_leaf_holds_the_traced_values():
    workload = FullRank()
    params, _ = workload.init_model_fn(jax.random.PRNGKey(0))
    module = Submission(Settings, lambda s, context: context.descend(), traced=True)
    slow, fast = (StepConfig.create(module, workload, params, {"learning_rate": r}) for r in (1, 2))
    assert jax.tree.structure(slow) == jax.tree.structure(fast)
    assert [float(config.settings.learning_rate) for config in (slow, fast)] == [1, 2]
