"""The hyperparameter `precision`, in the shared step and in the shim."""

import json

import jax
import numpy as np
import pytest

from algoperf_shim.runner.store import checkpoint
from submissions import nadamw
from submissions.core.trial import Trial

from ..lowered import flops_by_type
from ..shim.test_resume import RUN, assert_same_run, trial
from ..support import Run, assert_close, distance, read_csv, training_part
from ..toy import Toy, make_batch

pytestmark = pytest.mark.devices

DELAYED = {
    "precision": "fp8_hybrid",
    "fp8_scaling": "delayed",
    "loss_scale": {"growth_interval": 2},
}


@pytest.mark.parametrize(
    ("mode", "types"),
    [
        ("bf16", {"bf16"}),
        ("fp16", {"f16"}),
        ("e4m3", {"f8E4M3FN", "bf16"}),
        ("fp8", {"f8E4M3FN", "f8E5M2", "bf16"}),
    ],
)
def test_the_hyperparameter_converts_every_matmul_and_nothing_that_is_kept(mode, types):
    run = Run("nadamw", {"precision": mode}).train(20)
    carry = training_part((run.state, run.params, run.model_state))
    lowered = flops_by_type(run.rest.trace(*carry[1:], make_batch(0), jax.random.PRNGKey(0)))
    assert {name for pair in lowered for name in pair} == types
    assert {leaf.dtype.name for leaf in jax.tree.leaves(carry)} == {"float32", "int32"}
    exact = Run("nadamw").train(20)
    assert distance(run.params, exact.params) > 1e-6
    assert run.loss() == pytest.approx(exact.loss(), rel=0.02)


def test_the_loss_scale_is_on_the_mesh_and_the_loss_need_not_be():
    workload, key = Toy(), jax.random.PRNGKey(0)
    workload.traces_rates = False  # As in the official workloads. A traced rate is on the mesh.
    params, model_state = jax.eval_shape(workload.init_model_fn, key)
    started = Trial(nadamw.SUBMISSION, workload, {"precision": "float16"}, params)
    lowered = flops_by_type(started.trace(params, model_state, make_batch(0), key))
    assert set(lowered) == {("f16", "f16")}


def test_the_norm_and_the_clipping_see_unscaled_gradients():
    keys = {"grad_clip": 0.1, "warmup_steps": 0}
    plain, scaled = (
        Run("momentum", k).train(3).prepare_for_eval() for k in (keys, {**keys, "loss_scale": 1024})
    )
    assert_close(scaled.params, plain.params, atol=1e-7)
    assert scaled.log.rows[2] == pytest.approx({**plain.log.rows[2], "loss_scale": 1024})


def test_an_overflow_changes_only_the_scale_and_the_count():
    run = Run("nadamw", {"precision": "float16", "loss_scale": {"initial_scale": 2**24}}).started()
    state, *rest = run.snapshot()
    state.update(skipped=np.int32(1), consecutive_skips=np.int32(1))
    state["loss_scale"]["scale"] = np.float32(2**23)
    assert_close(run.step().snapshot(), (state, *rest))
    rows = run.train(19).prepare_for_eval().log.rows
    assert rows[19]["loss_scale"] == 2 ** (24 - rows[19]["skipped_steps"]) and run.state["step"] > 5


def test_bad_data_leaves_the_fp8_state_alone_and_an_empty_batch_the_scale_too():
    run = Run("nadamw", DELAYED).train(3)
    before, batch = run.snapshot()[0], make_batch(0)
    run.step({**batch, "weights": 0 * batch["weights"]})
    assert_close(run.state["loss_scale"], before["loss_scale"])
    batch["inputs"][0, 0] = np.inf
    assert run.step(batch).state["skipped"] == 2
    assert_close(run.state["fp8"], before["fp8"])


def test_fp8_state_is_the_plain_amax_whatever_the_clipping_and_decay():
    run = Run("nadamw", {**DELAYED, "grad_clip": 1e-3, "weight_decay": 1})
    kernel = np.array(run.params["Dense_0"]["kernel"])
    ranges = run.step().state["fp8"]["ranges"]
    assert ranges[0, :2].tolist() == [np.abs(make_batch(0)["inputs"]).max(), np.abs(kernel).max()]


def test_scalers_survive_the_official_kind_of_resume():
    resumed = Run("nadamw", DELAYED).train(5).resumed().train(4)
    assert_close(resumed.snapshot(), Run("nadamw", DELAYED).train(9).snapshot())


@pytest.mark.slow
def test_scalers_survive_the_shims_resume(shim):
    command = (*RUN, *(f"--hparam={key}={json.dumps(value)}" for key, value in DELAYED.items()))
    shim(*command, "--experiment_name=whole", "--max_global_steps=20")
    shim(*command, "--experiment_name=cut", "--max_global_steps=10")
    shim(*command, "--experiment_name=cut", "--max_global_steps=20", "--resume_last_run")
    assert_same_run("cut", "whole")


@pytest.mark.slow
def test_a_float32_checkpoint_resumes_in_other_modes_with_fresh_scalers(shim):
    shim(*RUN, "--max_global_steps=10")
    resume = ("run", "--resume_last_run")
    shim(*resume, "--max_global_steps=20", "--hparam=precision=fp16")
    scales = [
        row["loss_scale"] for row in read_csv(trial("nadamw") / "measurements.csv") if row["loss"]
    ]
    assert scales == [""] * 10 + ["32768.0"] * 10
    shim(*resume, "--max_global_steps=30", "--hparam=precision=fp8", "--hparam=fp8_scaling=delayed")
    leaves = checkpoint.load_latest(trial("nadamw")).leaves
    assert (leaves["optimizer_state", "step"], leaves["optimizer_state", "fp8", "count"]) == (
        30,
        10,
    )
    assert ("optimizer_state", "loss_scale", "scale") not in leaves


def test_explain(shim):
    printed = shim("explain", "--hparam=precision=fp8")
    # Each example costs 2 × 64 × 128, 3 × 128 × 128 and 3 × 128 × 10 products in the three layers.
    assert f"{3840 / (16384 + 49152 + 3840):.2%}" in printed
    assert all(text in printed for text in ("divide by 16", "Mlp/Dense_2", "fp8 is"))
    assert "float16, fp8_e4m3" in shim("explain", "--hparam=precision=int8", status=2)
