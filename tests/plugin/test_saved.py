"""A resumed trial goes on under the rules that it began with, in the official runner's form."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

from submissions import nadamw
from submissions.core import AdamSettings, HyperparameterError, Submission, setting
from submissions.core.checkpoint import FORMAT_VERSION

from ..full_rank import FullRank, make_batch
from ..support import ROOT, Run, assert_close, read_csv
from ..toy import Toy


def restored(old, new):
    """Gives the run `new` the checkpoint of `old`."""
    trees = serialization.from_bytes(new.snapshot(), serialization.to_bytes(old.snapshot()))
    trees = jax.tree.map(lambda x: jnp.stack([x] * jax.device_count()), trees)
    (new.state, new.params, new.model_state), new.global_step = trees, old.global_step
    return new


def with_defaults(build=nadamw.build, **defaults):
    fields = [(name, type(value), value) for name, value in defaults.items()]
    cls = dataclasses.make_dataclass(
        "Own", fields, bases=(AdamSettings,), frozen=True, kw_only=True
    )
    return Submission(cls, build, traced=True)


def assert_goes_on(old, new):
    new = restored(old.train(6).prepare_for_eval(), new).train(6).prepare_for_eval()
    rows = old.train(6).prepare_for_eval().log.rows
    assert_close(new.params, old.params, atol=1e-7)
    assert new.log.rows == {step: pytest.approx(rows[step]) for step in range(6, 12)}
    return new


@pytest.mark.parametrize(
    "changed",
    [{"learning_rate": 0.02}, {"weight_average": "ema", "precision": "bfloat16"}],
    ids=str,
)
def test_a_default_that_has_changed_since_does_not_reach_it(changed, caplog):
    new = assert_goes_on(Run("nadamw", {}), Run(with_defaults(**changed), {}))
    assert all(f"{name} is " in caplog.text for name in changed)
    caplog.clear()
    assert restored(new, Run("nadamw", {})).step().state["step"] == 13 and not caplog.text


@pytest.mark.slow
@pytest.mark.once
def test_it_keeps_its_total_steps_and_its_roles():
    edited = Toy()
    edited.step_hint, edited.roles = 1000, {"Dense_1/kernel": "vector"}
    assert_goes_on(Run("muon", {}), Run("muon", {}, edited))


@pytest.mark.slow
@pytest.mark.once
def test_sprints_factors_apply_once():
    keys = {"learning_rate_factor": 0.5, "weight_decay_factor": 2.5}
    assert_goes_on(Run("sprint", keys), Run("sprint", {}))


@pytest.mark.slow
@pytest.mark.once
def test_a_given_precision_holds_and_its_scalers_start_afresh():
    old = Run("nadamw", {"precision": "fp8", "fp8_scaling": "delayed"}).train(3)
    new = restored(old, Run("nadamw", {"precision": "float16"})).step()
    assert new.state["step"] == 4 and new.state["fp8"] == {}
    assert new.state["loss_scale"]["scale"] == 2**15


@pytest.mark.slow
@pytest.mark.once
def test_a_value_that_cannot_be_put_back_is_refused():
    def own(function):
        @dataclasses.dataclass(frozen=True, kw_only=True)
        class Own(AdamSettings):
            shape: type = setting(function, "A class.")

        return Run(Submission(Own, nadamw.build), {})

    assert restored(own(int).step(), own(int)).step().state["step"] == 2
    with pytest.raises(HyperparameterError, match=r"began with shape = .*int"):
        restored(own(int).step(), own(float)).step()


@pytest.mark.parametrize(("old", "new"), [("nadamw", "adamw"), ("ademamix", "nadamw")])
def test_another_algorithms_state_is_refused(old, new):
    with pytest.raises(HyperparameterError, match="differ at optimizer_state/optimizer/0/"):
        restored(Run(old, {}).step(), Run(new, {})).step()


def test_a_later_version_is_refused():
    run = Run("nadamw").step()
    run.state = {**run.state, "version": np.int32(FORMAT_VERSION + 1)}
    with pytest.raises(HyperparameterError, match=f"format version {FORMAT_VERSION + 1}"):
        run.step()


@pytest.mark.devices
def test_the_copies_of_an_official_resume_are_freed_before_the_step():
    old = Run("sprint", {}).train(2).prepare_for_eval()
    new = restored(old, Run("sprint", {}))
    copies = jax.tree.leaves((new.state, new.params, new.model_state))
    new.taken_in()
    assert all(leaf.is_deleted() for leaf in copies)
    assert_close(new.step().params, old.step().params)


@pytest.mark.devices
@pytest.mark.parametrize("modes", [("replicated", "full"), ("optimizer_state", "replicated")])
def test_blocks_that_the_devices_do_not_divide_resume_in_another_mode(modes):
    def odd(params, x):
        return jnp.tanh(x @ params["a"]) @ params["b"] @ params["c"]

    class Odd(FullRank):  # It has 27 blocks.
        def init_model_fn(self, rng):
            weights = np.random.default_rng(0).normal(0, 0.3, (3, 15, 15)).astype("f")
            self._param_types = {}
            return dict(zip("abc", weights, strict=True)), None

        def model_fn(self, params, batch, *_, **__):
            return jnp.pad(odd(params, batch["inputs"][:, :15]), [(0, 0), (0, 1)]), None

    keys = ({"sharding": mode, "max_preconditioner_dim": 8} for mode in modes)
    old, new = (Run("sprint", k, Odd(), make_batch) for k in keys)
    new = restored(old.train(4).prepare_for_eval(), new).train(4)
    assert_close(new.params, old.train(4).params, atol=1e-5)


def test_a_typed_random_key_can_be_saved_without_an_evaluation():
    def update(grads, key, params):
        return grads, jax.random.split(key)[0]

    keyed = optax.GradientTransformation(lambda _: jax.random.key(1, impl="rbg"), update)
    module = Submission(AdamSettings, lambda s, x: x.descend(keyed))
    old = Run(module, {}).train(2)
    assert_close(old.resumed().step().snapshot(), old.step().snapshot())


@pytest.mark.slow
@pytest.mark.once
def test_the_shim_keeps_a_trials_settings_through_an_edit(shim, tmp_path):
    source = (ROOT / "examples" / "my_optimizer.py").read_text()
    for folder, text, flags in (
        ("before", source, ["--max_global_steps=25"]),
        (
            "after",
            source.replace("= 2e-3", "= 2e-2"),
            ["--max_global_steps=27", "--resume_last_run"],
        ),
    ):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "opt.py").write_text(text)
        shim("run", f"--submission_path={folder}/opt.py", *flags)
    rows = read_csv(next(tmp_path.rglob("measurements.csv")))
    rates = [float(row["learning_rate"]) for row in rows if row["learning_rate"]]
    assert len(rates) == 27 and rates[25] == pytest.approx(rates[24], rel=0.02)
    ended = shim("run", "--submission_path=before/opt.py", *flags, status=2)
    assert "another version" in ended  # With no step left, its result would pass for this code's.
