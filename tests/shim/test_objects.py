"""The API takes Python objects, NumPy's numbers and optax's names."""

import collections
import functools
import inspect
import json
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from algoperf_shim import api, spec
from algoperf_shim.fingerprint import Fingerprint
from algoperf_shim.runner.plan.loading import load_submission
from algoperf_shim.runner.plan.optax_names import optax_optimizers
from algoperf_shim.runner.trial.compiles import compiles
from algoperf_shim.tuner.ranges import around_defaults
from submissions import lion
from submissions.core import AdamSettings, Submission, from_optax

from ..line import Line
from ..support import ROOT, TOY, Run, assert_close, python, read_csv
from ..toy import Toy, make_batch

pytestmark = pytest.mark.usefixtures("other_peoples_code")


def my_lion(learning_rate=0.05, b1=0.9, weight_decay=0.0):
    return optax.lion(learning_rate, b1=b1, weight_decay=weight_decay)


def build(settings: AdamSettings, context):
    return context.descend(optax.scale_by_adam(settings.beta1, settings.beta2))


def hashes(row):
    return [x["validation/hash"] for x in read_csv(Path(row["folder"], "eval_measurements.csv"))]


def by_hand(optimizer, steps):
    """A plain optax loop, on the batches that `Run` takes."""
    workload = Toy()
    params, _ = workload.init_model_fn(jax.random.PRNGKey(0))
    run = Run("adamw", {"dropout_rate": 0.0})

    def loss(weights, batch):
        mode = spec.ForwardPassMode.TRAIN
        key = jax.random.PRNGKey(0)
        logits, _ = workload.model_fn(weights, batch, run.model_state, mode, key, True, 0.0)
        found = workload.loss_fn(batch["targets"], logits, batch.get("weights"))
        return found["summed"] / found["n_valid_examples"]

    state, gradient = optimizer.init(params), jax.jit(jax.grad(loss))
    for step in range(steps):
        updates, state = optimizer.update(gradient(params, make_batch(step)), state, params)
        params = optax.apply_updates(params, updates)
    return params


def test_a_function_trains_as_its_optimizer_does_in_a_plain_loop():
    keys = {"b1": 0.8, "weight_decay": 0.5, "warmup_steps": 4, "schedule": "constant"}
    run = Run(from_optax(optax.adamw), keys | {"learning_rate": 0.01, "dropout_rate": 0.0})
    wanted = by_hand(optax.adamw(optax.linear_schedule(0, 0.01, 4), b1=0.8, weight_decay=0.5), 8)
    assert_close(run.train(8).params, wanted, atol=2e-5)


def test_an_optimizer_without_a_learning_rate_runs_as_it_is_and_can_gain_weight_decay():
    submission = from_optax(lambda: optax.sgd(0.1, momentum=0.5))
    run = Run(submission, {"dropout_rate": 0.0})
    assert_close(run.train(5).params, by_hand(optax.sgd(0.1, momentum=0.5), 5), atol=1e-5)
    run = Run(submission, {"dropout_rate": 0.0, "weight_decay": 0.01})
    decayed = optax.chain(optax.sgd(0.1, momentum=0.5), optax.add_decayed_weights(-0.01))
    assert_close(run.train(5).params, by_hand(decayed, 5), atol=1e-5)


def test_a_number_that_the_function_branches_on_stays_a_python_number():
    def mine(learning_rate=0.1, momentum=0.5, scale=1.0):
        inner = optax.sgd(learning_rate, momentum=momentum if momentum > 0 else None)
        return optax.chain(inner, optax.scale(scale))

    submission = from_optax(mine)
    Run(submission, {}).step()
    with compiles() as compiled:
        Run(submission, {"learning_rate": 0.2, "scale": 0.5}).step()
    assert not any("train_step" in name for name in compiled)
    assert np.isfinite(Run(submission, {"momentum": 0.0}).train(2).loss())


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(optax_optimizers()))
def test_every_optax_optimizer_takes_a_step_by_its_name_or_says_what_it_lacks(shim, name):
    signature = inspect.signature(optax_optimizers()[name]).parameters.values()
    needed = [p.name for p in signature if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if set(needed) - {"learning_rate"}:
        with pytest.raises(api.ShimError, match="has no default for"):
            api.run(name, Line, max_global_steps=1)
        return
    (row,) = api.run(name, Line, max_global_steps=10, save_checkpoints=False).rows
    assert row["steps"] == 10 and np.isfinite(row["validation"])
    assert len(set(hashes(row))) > 1 or name in ("optax.fromage",)  # Its weights start at zero.


def test_a_search_starts_from_the_optimizers_own_learning_rate():
    axes = around_defaults(load_submission("optax.contrib.prodigy"), TOY, 100)
    assert axes["learning_rate"].low < 1 < axes["learning_rate"].high
    assert "one_minus_b1" in around_defaults(load_submission("optax.lion"), TOY, 100)


def test_a_wrong_optax_name_gets_the_nearest(shim):
    assert "Did you mean optax.lion?" in shim("run", "--submission_path=optax.lino", status=2)


@pytest.mark.slow
@pytest.mark.once
def test_an_optax_name_is_listed_checked_and_exported(shim):
    assert "The optimizer's argument b1." in shim("list", "optax.lion")
    assert "Failures: 0" in shim("check", "optax.adamw")
    shim("export", "optax.lion", "--tuning_ruleset=self", "--output_dir=out", "--hparam=b1=0.5")
    exported = load_submission("out/self_tuning/optax_lion").module
    wanted = Run(load_submission("optax.lion").module, {"b1": 0.5}).train(4).params
    assert_close(Run(exported).train(4).params, wanted)


@pytest.mark.slow
@pytest.mark.once
def test_each_kind_of_object_gives_the_same_result_here_and_in_a_worker(shim):
    submissions = {
        "function": my_lion,
        "partial": functools.partial(my_lion, b1=0.5),
        "built": optax.sgd(0.1),
        "build": build,
        "submission": Submission(AdamSettings, build),
        "ours": lion.SUBMISSION,
    }
    here, there = (
        api.study(submissions, Line(), num_studies=1, jobs=jobs, experiment_dir=f"jobs{jobs}").rows
        for jobs in (0, 1)
    )
    assert [row["submission"] for row in there] == list(submissions)
    assert list(map(hashes, here)) == list(map(hashes, there))
    assert hashes(there[3]) == hashes(there[4]) and len({tuple(hashes(x)) for x in there}) == 5


@pytest.mark.slow
@pytest.mark.once
def test_a_tuned_function_goes_on_to_the_other_commands(shim):
    tuned = api.tune(my_lion, {"fit": Line()}, num_tuning_trials=2, jobs=0)
    (row,) = api.study(tuned, {"fit": Line()}, num_studies=1, jobs=0).rows
    assert (row["submission"], row["workload"]) == ("my_lion_tuned", "fit") and "note" not in row
    assert row["hparam/learning_rate"] == tuned.shared["learning_rate"]
    edited = tuned.on(functools.partial(my_lion, b1=0.5))
    (row,) = api.study(edited, {"fit": Line()}, num_studies=1, jobs=0).rows
    assert (row["submission"], row["note"]) == ("my_lion_tuned_v2", "tuned on other code")
    with pytest.raises(api.ShimError, match="Pass it from Python"):
        api.run(str(tuned.folder / "shared.json"))
    assert api.check(build).failures == 0
    assert api.explain(my_lion, Line).explanation.settings.b1 == 0.9
    assert len(api.cost(my_lion, "ogbg", compile=False).rows) == 1


def test_what_a_worker_cannot_receive_is_refused_with_the_fix(shim):
    lock = threading.Lock()

    def locked(learning_rate=0.1):
        with lock:
            return optax.sgd(learning_rate)

    with pytest.raises(api.ShimError, match="pass jobs=0"):
        api.study(locked, Line(), num_studies=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"submission": 3}, "is no submission"),
        ({"workload": object()}, "is no workload"),
        ({"submission": lambda: 3}, "Let it return an optax optimizer"),
        ({"max_steps": 3}, "Did you mean max_global_steps?"),
        ({"batch_size": 1.5}, "Give a whole number above 0"),
        ({"hparams": [1]}, "must be a mapping"),
    ],
)
def test_a_bad_argument_is_refused_with_its_cause(shim, arguments, message):
    with pytest.raises(api.ShimError, match=message):
        api.run(**{"workload": Line} | arguments)


def test_numpy_scalars_and_any_mapping_are_logged_as_pythons_own(shim):
    hparams = collections.UserDict(
        learning_rate=np.float32(0.25),
        warmup_steps=jnp.int32(5),
        roles=collections.UserDict({"*/kernel": "head"}),
    )
    counts = {
        "rng_seed": np.arange(3)[1],
        "batch_size": np.int64(32),
        "max_global_steps": np.int8(1),
    }
    (row,) = api.run("adamw", Line, hparams=hparams, tuning_ruleset="self", **counts).rows
    flags = json.loads(Path(row["folder"], "flags_0.json").read_text())
    assert [flags[name] for name in counts] == [1, 32, 1]
    assert flags["hparams"] == {
        "learning_rate": 0.25,
        "warmup_steps": 5,
        "roles": {"*/kernel": "head"},
    }


@pytest.mark.parametrize("name", ["run", "study", "tune", "race", "ablate", "sensitivity"])
def test_a_function_has_a_signature_with_each_of_its_commands_flags(shim, name):
    parameters = inspect.signature(getattr(api, name)).parameters
    assert name in dir(api) and all(p.kind is not p.VAR_KEYWORD for p in parameters.values())
    lines = shim(name, "--help").splitlines()
    flags = {
        x.split(":")[0].strip()[2:].removeprefix("[no]") for x in lines if x.startswith("  --")
    }
    renamed = {"hparam": "hparams", "submission_path": "submission", "change": "changes"}
    for_the_shell = {"output_dir", "formats", "coordinator_address", "num_processes", "process_id"}
    assert "data_dir" in flags
    assert {renamed.get(flag, flag) for flag in flags} - for_the_shell <= parameters.keys()


CELL = """
import dataclasses, functools, sys
import flax.linen as nn, numpy as np, optax
from algoperf_shim.fingerprint import Fingerprint
from algoperf_shim.workloads import make_workload
from submissions.core import Settings, Submission

SCALE = {scale}
def helper(): return optax.scale(SCALE)
def mine(learning_rate=0.1): return optax.chain(helper(), optax.sgd(learning_rate)){comment}

@dataclasses.dataclass(frozen=True, kw_only=True)
class Mine(Settings):
    decay: float = {decay}
submission = Submission(Mine, lambda s, context: context.descend(optax.trace(s.decay)))

class Net(nn.Module):
    @nn.compact
    def __call__(self, x): return nn.Dense(1)(nn.{activation}(nn.Dense(4)(x)))
unused = [Net() for _ in range({unused})]
x = np.random.default_rng(0).normal(size=(50, 3))
x[7, 1] = {entry}
workload = make_workload(Net(), optax.squared_error, (x, x[:, :1]), steps=5)
print(*(Fingerprint(value).digest for value in (mine, submission, workload)))
"""


@pytest.mark.slow
def test_a_cells_objects_are_known_by_what_they_do_in_any_process():
    first = {"scale": 1, "decay": 0.5, "activation": "relu", "entry": 0, "comment": "", "unused": 0}

    def digests(**changes):
        return python("-c", "\n" * len(changes) + CELL.format(**first | changes)).split()

    def changed(**changes):
        return [a != b for a, b in zip(plain, digests(**changes), strict=True)]

    plain = digests()
    assert changed(comment="  # A remark.", unused=3) == [False, False, False]
    assert changed(scale=2, entry=1) == [True, False, True]
    assert changed(decay=0.6, activation="tanh") == [False, True, True]


def test_a_wrapped_function_is_known_by_its_wrappers_arguments_and_its_derivative():
    def digests(axis, slope):
        sign = jax.custom_jvp(lambda x: jnp.sign(x))
        sign.defjvp(lambda x, dx: (jnp.sign(x[0]), slope * dx[0]))
        return [Fingerprint(x).digest for x in (jax.vmap(jnp.sum, in_axes=axis), jax.jit(sign))]

    first, again, other = digests(0, 1), digests(0, 1), digests(1, 2)
    assert first == again and not set(first) & set(other)


@pytest.mark.slow
@pytest.mark.once
def test_the_example_notebook_runs_in_a_real_kernel(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "the label signum_v2" in "".join(output.get("text", "") for output in outputs)
    study = tmp_path / "experiments" / "study"
    old, new = (study / x / "study_0/digits_mlp_jax/trial_1" for x in ("signum", "signum_v2"))
    sources = ["".join(x.read_text() for x in trial.glob("source/*")) for trial in (old, new)]
    assert ["nesterov=True" in source for source in sources] == [False, True]
    assert "def signum" in sources[0]
    losses = [
        read_csv(trial / "eval_measurements.csv")[-1]["validation/loss"] for trial in (old, new)
    ]
    assert losses[0] != losses[1] and max(map(float, losses)) < 0.5
