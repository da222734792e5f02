"""Workload objects are copied, and sent to worker processes."""

import copy
import json
import pickle

import cloudpickle
import jax
import numpy as np
import optax
import pytest

from algoperf_shim.errors import ShimError
from algoperf_shim.workloads import builtin, make_workload, name_of, reference_of

from ..support import python
from ..toy import Toy
from . import nets

pytestmark = pytest.mark.usefixtures("other_peoples_code")

X = np.random.default_rng(0).normal(3, 2, (200, nets.WIDTH))
Y = X.argmax(1)
CROSS_ENTROPY = optax.softmax_cross_entropy_with_integer_labels

USE = """
def use(workload):
    import jax
    from algoperf_shim import spec
    from algoperf_shim.workloads import data_digest, name_of

    key = jax.random.PRNGKey(1)
    params, state = workload.init_model_fn(key)
    batch = next(workload._build_input_queue(key, "train", "", 8))
    outputs, state = workload.model_fn(params, batch, state, spec.ForwardPassMode.TRAIN, key, True)
    result = workload.eval_model(16, params, state, key, "", None, 0)
    return [name_of(workload), data_digest(workload, None), outputs.tolist(), result]
"""
WORKER = """
import json, pathlib, pickle
print(json.dumps([use(w) for w in pickle.loads(pathlib.Path("workloads.pickle").read_bytes())]))
"""


def made(model=None, data=(X, Y), **arguments):
    return make_workload(model or nets.linen(), CROSS_ENTROPY, data, **arguments)


def equinox_mlp(key):
    eqx = pytest.importorskip("equinox")
    return eqx.nn.MLP(nets.WIDTH, nets.WIDTH, 8, depth=1, activation=lambda x: x * x, key=key)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("is_nnx", [False, True])  # NNX does not import on every JAX.
def test_used_workloads_do_the_same_in_another_process(is_nnx, tmp_path):
    exec(USE, names := {})
    forms = [form for form in nets.FORMS if form.__name__.startswith("nnx") == is_nnx]
    workloads = [made(form(), name=form.__name__) for form in forms]
    if not is_nnx:
        workloads += [made(data=lambda: ((X[i::4], Y[i::4]) for i in range(4))), builtin("digits")]
        workloads += [made(equinox_mlp), made(equinox_mlp(jax.random.PRNGKey(0)))]
    unused = [set(workload.__getstate__()) for workload in workloads]
    expected = [names["use"](workload) for workload in workloads]
    for workload in workloads:
        workload.attach_metrics_logger(x for x in ())  # A generator cannot be pickled.
    assert [set(workload.__getstate__()) for workload in workloads] == unused
    (tmp_path / "workloads.pickle").write_bytes(pickled := cloudpickle.dumps(workloads))
    assert b"PjitFunction" not in pickled
    printed = python("-c", USE + WORKER, cwd=tmp_path)
    assert json.loads(printed.splitlines()[-1]) == expected


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("name", ["small_ogbg", "small_lm", "student"])
def test_loading_leaves_no_trace_in_the_state(name, data_dir):
    if name == "small_ogbg":
        pytest.importorskip("rdkit")
    workload = builtin(name)
    before = pickle.dumps(workload)
    batch = next(workload._build_input_queue(jax.random.PRNGKey(0), "train", data_dir, 8))
    assert pickle.dumps(workload) == before
    for twin in (copy.copy(workload), pickle.loads(before)):
        again = next(twin._build_input_queue(jax.random.PRNGKey(0), "train", data_dir, 8))
        jax.tree.map(np.testing.assert_array_equal, again, batch)
        assert twin.num_train_examples == workload.num_train_examples
        assert reference_of(twin) == name
    workload.num_train_examples = 1000
    assert reference_of(workload) is None


def test_a_copy_has_facts_and_a_model_of_its_own():
    workload = builtin("small_lm", width=32)
    twin = copy.copy(workload)
    twin.step_hint, twin.model = 7, workload.model.clone(width=64)
    assert twin.init_model_fn(jax.random.PRNGKey(0))[0]["embed"]["embedding"].shape == (65, 64)
    assert (workload.step_hint, workload.width, workload._param_shapes) == (500, 32, None)
    assert (reference_of(workload), reference_of(twin)) == ("small_lm:width=32", None)


def test_a_one_shot_iterator_can_be_copied_but_not_pickled():
    workload = made(data=((X[i::4], Y[i::4]) for i in range(4)), roles={"a": "bias"})
    with pytest.raises(
        ShimError, match="Pass a function that makes the iterator, or run with jobs"
    ):
        cloudpickle.dumps(workload)
    twin = copy.copy(workload)
    twin.roles.clear()
    key = jax.random.PRNGKey(0)
    batches = [next(own._build_input_queue(key, "train", "", 8)) for own in (workload, twin)]
    jax.tree.map(np.testing.assert_array_equal, *batches)
    assert workload.roles == {"a": "bias"}


def test_an_object_is_named_as_it_was_told_or_after_its_class():
    class MyMLPOn2Moons(Toy):
        pass

    names = map(name_of, (made(name="moons-2"), made(), MyMLPOn2Moons(), builtin("mnist")))
    assert list(names) == ["moons-2", "workload", "my_mlp_on2_moons", "mnist"]
    assert reference_of(made(name="mnist")) is None and reference_of(Toy()) is None
    for name in ("", "a/b", "..", "a:b", 3):
        with pytest.raises(ShimError, match="cannot name a folder"):
            made(name=name)
