"""What the log shows of the inside of a run."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from algoperf_shim.runner.trial.compiles import compiles
from submissions import momentum

from ..any_model.plain import Plain, squared_error
from ..support import Run, assert_close

pytestmark = pytest.mark.devices
RNG = np.random.default_rng(0)
LAYERS = ("m", "z", "a", "k")  # In the model's order, which is not that of the tree's leaves.
PARAMS = {name: RNG.normal(0, 0.5, (4, 4)).astype("f") for name in LAYERS}
INPUTS, TARGETS = RNG.normal(size=(2, 8, 4)).astype("f")


def apply(params, inputs):
    """The root is finite at 0 and its slope is not, so the fault is in layer a's backward pass."""
    x, offset = inputs
    for name in LAYERS:
        x = x @ params[name]
        x = jnp.tanh(x + jnp.sqrt(0 * x + offset) if name == "a" else x)
    return x


def batch(is_sound=True):
    return {"inputs": (INPUTS, np.full((8, 4), is_sound, "f")), "targets": TARGETS}


WORKLOAD = Plain(PARAMS, apply)


def run_of(keys, module="momentum", batches=lambda _: batch()):
    return Run(module, {"warmup_steps": 0, **keys}, WORKLOAD, batches)


def test_the_periods_choose_the_rows_and_change_neither_the_run_nor_its_program():
    plain = run_of({}).train(13)
    with compiles() as names:
        run = run_of({"log_period": 4, "diagnostics_period": 6}).train(13).prepare_for_eval()
    assert not any("train_step" in name for name in names)
    assert_close(run.params, plain.params)
    assert list(run.log.rows) == [0, 4, 6, 8, 12]
    assert [step for step, row in run.log.rows.items() if "layer/a/grad_norm" in row] == [0, 6, 12]


def test_the_norms_are_those_of_the_weights_the_gradient_and_the_change():
    run = run_of({"diagnostics_period": 2, "grad_clip": 1e-2}).train(2)
    before = run.snapshot()[1]
    after, row = run.step().prepare_for_eval().snapshot()[1], run.log.rows[2]
    grads = jax.grad(lambda p: squared_error(apply(p, batch()["inputs"]), TARGETS))(before)
    for name in LAYERS:
        parts = before[name], grads[name], after[name] - before[name]
        weight, grad, update = map(np.linalg.norm, parts)
        columns = ("weight_norm", "grad_norm", "update_norm", "update_ratio")
        logged = [row[f"layer/{name}/{column}"] for column in columns]
        assert logged == pytest.approx([weight, grad, update, update / weight], rel=1e-4)


def test_a_planted_fault_is_found_from_the_log_alone():
    run = run_of({}, batches=lambda step: batch(step not in (133, 134))).train(150)
    rows = run.prepare_for_eval().log.rows
    assert list(rows) == [*range(101), 133]
    faults = {key: value for row in rows.values() for key, value in row.items() if "fault" in key}
    assert faults == {"fault/gradient/a": 133}


def test_an_optimizer_logs_numbers_of_its_own():
    def metrics(s, state, params):
        return {"largest": jnp.abs(params["m"]).max(), "beta": s.beta1}

    run = run_of({"beta1": 0.5}, dataclasses.replace(momentum.SUBMISSION, metrics=metrics))
    row = run.train(2).prepare_for_eval().log.rows[1]
    assert (row["optimizer/largest"], row["optimizer/beta"]) == (abs(run.params["m"]).max(), 0.5)

    whole = dataclasses.replace(momentum.SUBMISSION, metrics=lambda s, state, params: params)
    with pytest.raises(ValueError, match=r"gave '.' the shape \(4, 4\)"):
        run_of({}, whole).step()
