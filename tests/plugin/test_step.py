"""The shared step with workloads that do awkward things."""

import enum
import functools
import sys
import types

import flax.core
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from algoperf_shim import spec
from algoperf_shim.runner.trial.compiles import compiles
from submissions import nadamw
from submissions.core import HyperparameterError, Settings, StepConfig, init_state, train_step
from submissions.core.monitor import Monitor
from submissions.core.step import Metrics

from ..support import TOY, Recorder, Run, assert_close, distance, training_part
from ..toy import Toy, make_batch

pytestmark = pytest.mark.devices


def test_logs_at_the_references_steps():
    rows = Run("nadamw").train(1002).prepare_for_eval().log.rows
    assert list(rows) == [*range(101), 500, 1000]
    assert set(rows[0]) == {"loss", "grad_norm", "learning_rate", "skipped_steps"}


def test_logging_does_not_wait_for_the_device():
    class InFlight:
        ready = False

        def is_ready(self):
            return self.ready

        def copy_to_host_async(self):
            pass

        def __array__(self, *_, **__):
            assert self.ready
            return metrics

    metrics = np.asarray(Run("nadamw").step().rest._monitor._latest.vector)
    workload = types.SimpleNamespace(metrics_logger=Recorder())
    monitor = Monitor(workload, Settings())
    for step in range(3):
        monitor.record(step, Metrics(InFlight()), is_logged=True, columns={})
    assert not workload.metrics_logger.rows
    InFlight.ready = True
    monitor.record(3, Metrics(InFlight()), is_logged=True, columns={})
    assert list(workload.metrics_logger.rows) == [0, 1, 2]


def test_buffers_are_donated_and_results_replicated():
    run = Run("nadamw").step()
    before = jax.tree.leaves((run.state["optimizer"], run.params, run.model_state))
    run.step()
    assert all(leaf.is_deleted() for leaf in before)
    for leaf in jax.tree.leaves(training_part((run.state, run.params, run.model_state))):
        assert leaf.sharding.is_fully_replicated and len(leaf.devices()) == jax.device_count()


def test_a_run_that_only_skips_stops_with_its_weights_usable(caplog):
    empty = {**make_batch(0), "weights": np.zeros(32, np.float32)}
    run = Run("nadamw", batches=lambda _: empty)
    start = run.snapshot()[1]
    with pytest.raises(spec.TrainingCompleteError, match="were all skipped"):
        run.train(200)
    assert run.global_step == 120
    assert "were all skipped" in caplog.text
    assert_close(run.prepare_for_eval().params, start)


def test_occasional_skips_do_not_stop_a_run():
    def batches(step):
        return {**make_batch(step), "weights": np.full(32, step % 2, np.float32)}

    run = Run("nadamw", {"max_consecutive_skips": 2}, batches=batches).train(100)
    assert (run.state["step"], run.state["skipped"]) == (50, 50)


def test_an_overflowing_norm_of_finite_entries_is_skipped():
    class Steep(Toy):
        def loss_fn(self, **arguments):
            loss = super().loss_fn(**arguments)
            return {**loss, "summed": 1e25 * loss["summed"]}

    run = Run("nadamw", {"grad_clip": 1, "warmup_steps": 0}, Steep())
    before = run.snapshot()
    assert_close(run.step().snapshot()[1:], before[1:])
    assert run.state["skipped"] == 1


@pytest.mark.parametrize("batch_norm", [False, True])
def test_a_change_of_state_container_costs_no_second_compile(batch_norm):
    class Fickle(Toy):
        def model_fn(self, *args, **kwargs):
            logits, state = super().model_fn(*args, **kwargs)
            state = jax.tree.map(lambda x: x.reshape(1, 1, -1), state)
            return logits, flax.core.freeze(state) if state else None

    run = Run("nadamw", workload=Fickle(batch_norm))
    with compiles() as names:
        run.train(3)
    assert sum("train_step" in name for name in names) == 1
    assert_close(run.params, Run("nadamw", workload=Toy(batch_norm)).train(3).params)


def test_state_that_appears_on_the_first_step_is_kept():
    class Lazy(Toy):
        def model_fn(self, params, batch, state, *args, **kwargs):
            logits, _ = super().model_fn(params, batch, {}, *args, **kwargs)
            return logits, {"calls": state.get("calls", jnp.zeros(())) + 1}

    assert Run("nadamw", workload=Lazy(batch_norm=False)).train(3).model_state["calls"] == 3


def test_a_model_that_branches_on_the_dropout_rate_still_gets_it():
    class Branching(Toy):
        traces_rates = False  # As a workload that does not declare it.

        def model_fn(self, *args, dropout_rate=0.0, **kwargs):
            return super().model_fn(*args, dropout_rate=dropout_rate or 0.0, **kwargs)

    keys = {"dropout_rate": 0.5}
    expected = Run("nadamw", keys).train(5).params
    assert_close(Run("nadamw", keys, Branching()).train(5).params, expected, atol=1e-6)
    assert distance(Run("nadamw").train(5).params, expected) > 1e-4


def test_a_model_without_a_dropout_rate_trains_unless_the_user_set_one():
    class Without(Toy):
        def model_fn(self, params, batch, model_state, mode, rng, update_batch_norm):
            return super().model_fn(params, batch, model_state, mode, rng, update_batch_norm)

    assert Run("nadamw", None, Without()).step().state["step"] == 1
    with pytest.raises(HyperparameterError, match="model_fn has no such argument"):
        Run("nadamw", {"dropout_rate": 0.1}, Without())


def test_the_mode_comes_from_the_workloads_own_spec(monkeypatch):
    other = types.ModuleType("other_spec")
    other.ForwardPassMode = enum.Enum("ForwardPassMode", ["TRAIN", "EVAL"])
    monkeypatch.setitem(sys.modules, "other_spec", other)
    modes = []

    class Foreign(type("Workload", (), {"__module__": "other_spec"})):
        toy = Toy()

        def __getattr__(self, name):
            return getattr(self.toy, name)

        def model_fn(self, params, batch, state, mode, *args, **kwargs):
            modes.append(mode)
            return self.toy.model_fn(params, batch, state, mode, *args, **kwargs)

    Run("nadamw", workload=Foreign()).step()
    assert modes == [other.ForwardPassMode.TRAIN]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("criteo1tb_layernorm", 262_144),
        ("imagenet_resnet", 1024),
        ("imagenet_resnet_silu", 512),
        ("imagenet_resnet_large_bn_init", 1024),
        ("librispeech_deepspeech_tanh", 256),
        ("wmt_glu_tanh", 128),
    ],
)
def test_variants_have_batch_sizes(name, size):
    assert nadamw.get_batch_size(name) == size


def test_an_unknown_workload_raises_what_the_runner_catches():
    with pytest.raises(ValueError, match="Known workloads"):
        nadamw.get_batch_size("unheard_of")


def test_the_accelerators_form_of_the_guard_gives_the_same_run(monkeypatch):
    def batches(step):
        batch = make_batch(step)
        return {**batch, "inputs": batch["inputs"] * (np.nan if step == 2 else 1)}

    snapshots = []
    for backend in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda answer=backend: answer)
        snapshots.append(Run("nadamw", workload=Toy(), batches=batches).train(5).snapshot())
    assert_close(*snapshots, atol=1e-6)
    assert snapshots[1][0]["skipped"] == 1


def test_the_exported_step_gives_the_submissions_run_however_it_is_jitted():
    params, model_state = TOY.init_model_fn(jax.random.PRNGKey(0))
    config = StepConfig.create(nadamw.SUBMISSION, TOY, params, {"warmup_steps": 0})
    closed_over = (jax.jit(functools.partial(train_step, config)) for _ in range(2))
    carry = init_state(config, params), params, model_state
    for number, step in enumerate([*closed_over, functools.partial(jax.jit(train_step), config)]):
        *carry, metrics = step(*carry, make_batch(number), np.array([0, number], np.uint32))
    run = Run("nadamw", {"warmup_steps": 0}).train(3).prepare_for_eval()
    assert_close(carry[1], run.params, atol=1e-6)
    assert metrics.read()["loss"] == pytest.approx(run.log.rows[2]["loss"], rel=1e-5)


def test_the_step_after_an_evaluation_frees_the_evaluated_weights():
    """The runner still holds them, and on the official language model they take 1 GB."""
    run = Run("nadamw", {"weight_average": "ema"}).train(2).prepare_for_eval()
    stale = jax.tree.leaves((run.params, run.state["swap"]["held"]["params"]))
    run.step()
    assert all(leaf.is_deleted() for leaf in stale)
