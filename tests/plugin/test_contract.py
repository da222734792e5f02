"""What every submission promises."""

import inspect
import json

import jax
import numpy as np
import pytest

from algoperf_shim import workloads
from algoperf_shim.runner.plan.loading import builtin_names, hparams_dir
from algoperf_shim.runner.trial.compiles import compiles
from submissions import precision

from ..support import TOY, Run, assert_close, distance, submission, training_part
from ..toy import Toy, make_batch

pytestmark = [pytest.mark.devices, pytest.mark.parametrize("name", builtin_names())]


def spoiled(fault):
    batch = make_batch(0)
    if fault == "empty":
        batch["weights"][:] = 0
    else:
        batch["inputs"][5, 2] = fault
    return batch


def test_has_the_five_functions(name):
    module = submission(name)
    first = [
        "workload",
        "current_param_container",
        "current_params_types",
        "model_state",
        "hyperparameters",
    ]
    last = ["loss_type", "optimizer_state", "eval_results", "global_step", "rng"]
    assert list(inspect.signature(module.prepare_for_eval).parameters) == first + last
    assert list(inspect.signature(module.update_params).parameters) == [
        *first,
        "batch",
        *last,
        "train_state",
    ]
    assert module.data_selection(None, iter("ab"), None, None, None, None, 0, None) == "a"
    for workload in ("digits", "mnist", *workloads.SUITE):  # The zoo's bring their own sizes.
        assert (
            module.get_batch_size(workload) == workloads.builtin_class(workload).default_batch_size
        )


@pytest.mark.slow
@pytest.mark.once
def test_learns_with_no_hyperparameters(name, monkeypatch):
    monkeypatch.setattr(TOY, "step_hint", 1000)  # It is traced, so this costs no compile.
    run = Run(name)
    before = run.loss()
    assert run.train(600).prepare_for_eval().loss() < 0.7 * before


@pytest.mark.slow
@pytest.mark.once
def test_runs_in_low_precision(name):
    """The step applies the mode. Those that change its passes or weights take every mode.

    The rounding of fp8 moves one run of sprint by some 2.5% either way, so the loss is a mean.
    """

    def train(keys):
        streams = [lambda step, seed=seed: make_batch(1000 * seed + step) for seed in range(8)]
        runs = [
            Run(name, keys, batches=batches).train(30).prepare_for_eval() for batches in streams
        ]
        return runs[0], np.mean([run.loss() for run in runs])

    modes, number = precision.MODES[1:], builtin_names().index(name)
    exact, exact_loss = train({})
    for mode in modes if name in ("sprint", "sam", "schedule_free") else [modes[number % 4]]:
        low, low_loss = train({"precision": mode})
        assert low.state["step"] >= 28 and distance(low.params, exact.params) > 0, mode
        assert low_loss == pytest.approx(exact_loss, rel=0.03), mode


def test_state_keeps_its_structure_and_dtypes(name):
    def layout(run):
        return jax.tree.map(lambda x: jax.typeof(x).str_short(), (run.state, run.params))

    run = Run(name).started()
    before = layout(run)
    assert layout(run.train(3)) == before
    assert layout(run.prepare_for_eval()) == before
    assert all(leaf.size for leaf in jax.tree.leaves(run.state))


def test_bad_steps_change_nothing_but_the_count(name):
    run = Run(name).train(5)
    before = run.snapshot()
    for fault in (np.nan, np.inf, "empty"):
        run.step(spoiled(fault))
    before[0].update(skipped=np.int32(3), consecutive_skips=np.int32(3))
    assert_close(run.snapshot(), before)
    assert run.prepare_for_eval().log.rows[7]["skipped_steps"] == 3


def test_evaluation_and_resume_change_nothing(name):
    keys = {"precondition_frequency": 3} if name in ("shampoo", "soap") else None
    if name == "kl_soap":
        keys = {"precondition_frequency": 3, "precondition_warmup_steps": 2}
    expected = Run(name, keys).train(13).snapshot()
    run = Run(name, keys).train(1).prepare_for_eval().train(3).prepare_for_eval().prepare_for_eval()
    run = run.resumed().train(3).prepare_for_eval().resumed(extra_axes=2).train(5)
    assert_close(training_part(run.step().snapshot()), training_part(expected))


@pytest.mark.slow
@pytest.mark.once
def test_one_compile_serves_five_trials(name):
    points, workload = json.loads((hparams_dir() / f"{name}.json").read_text()), Toy()
    points[1]["grad_clip"] = 0.5
    with compiles() as names:
        losses = {
            Run(name, p, workload).train(2).prepare_for_eval().train(9).loss() for p in points
        }
    shapes = {point.get("norm_batch_size") for point in points}  # It changes the model's pass.
    assert sum("train_step" in name for name in names) == len(shapes)
    assert len(losses) == 5
