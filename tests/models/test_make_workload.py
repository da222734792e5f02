import itertools
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_expit, log_softmax

from algoperf_shim import param_utils, spec
from algoperf_shim.errors import ShimError
from algoperf_shim.workloads import load_workload, make_workload
from algoperf_shim.workloads.own.sources import Stream, fingerprints
from submissions import nadamw
from submissions.core import StepConfig
from submissions.core.features.evaluation import add_statistics

from ..support import ROOT, read_csv
from . import nets

pytestmark = pytest.mark.usefixtures("other_peoples_code")

X = np.random.default_rng(0).normal(3, 2, (200, nets.WIDTH))
Y = X.argmax(1)
KEY = np.array([0, 1], np.uint32)
CROSS_ENTROPY = optax.softmax_cross_entropy_with_integer_labels
GAIN = (lambda key: {"gain": jnp.ones(())}, lambda params, x: params["gain"] * x)
TRAIN, EVAL = spec.ForwardPassMode


def statistics(state):
    by_name = {path[-1]: x for path, x in jax.tree.leaves_with_path(state)}
    return [by_name[jax.tree_util.DictKey(name)] for name in ("mean", "var")]


@pytest.mark.parametrize("form", nets.FORMS)
def test_batch_norm_and_dropout(form):
    workload = make_workload(form(), CROSS_ENTROPY, (X, Y))
    params, state = workload.init_model_fn(KEY)
    batch = {"inputs": X.astype(np.float32), "targets": Y}
    config = StepConfig.create(nadamw.SUBMISSION, workload, params, {})

    @jax.jit
    def passes(key, rate):
        own, new = workload.model_fn(params, batch, state, TRAIN, key, True)
        chosen, _ = workload.model_fn(params, batch, state, TRAIN, key, True, rate)
        evaluated, _ = workload.model_fn(params, batch, new, EVAL, key, False, rate)
        return own, chosen, evaluated, new, add_statistics(config, params, new, batch, key, 0.0)[0]

    own, chosen, evaluated, new, renewed = jax.device_get(passes(KEY, 0.2))
    normal = (X - X.mean(0)) / X.std(0)
    for outputs, rate in ((own, nets.RATE), (chosen, 0.2)):
        assert np.mean(outputs == 0) == pytest.approx(rate, abs=0.06)
        np.testing.assert_allclose(outputs, (outputs != 0) * normal / (1 - rate), atol=1e-4)
        assert len(np.unique(outputs == 0, axis=0)) > 8
    assert not np.array_equal(own, passes(KEY + 1, 0.2)[0])

    assert jax.tree.structure(new) == jax.tree.structure(state)
    # Equinox divides its running statistics by the weight of their history.
    weight = 1 - nets.MOMENTUM if "equinox" in form.__name__ else 1
    mean = (1 - nets.MOMENTUM) * X.mean(0) / weight
    var = (nets.MOMENTUM + (1 - nets.MOMENTUM) * X.var(0)) / weight
    np.testing.assert_allclose(evaluated, (X - mean) / np.sqrt(var), atol=1e-4)
    np.testing.assert_allclose(statistics(renewed), [X.mean(0), X.var(0)], rtol=1e-4)


def test_a_function_of_a_key_lets_seeds_differ_and_a_module_keeps_its_weights():
    eqx = pytest.importorskip("equinox")

    def make(key):
        return eqx.nn.Linear(4, 4, use_bias=False, key=key)

    def weights(model):
        workload = make_workload(model, CROSS_ENTROPY, (X, Y))
        return [workload.init_model_fn(key)[0].weight for key in (KEY, KEY + 1)]

    module = make(KEY)
    np.testing.assert_array_equal(weights(module), [module.weight] * 2)
    np.testing.assert_allclose(weights(make), [module.weight, make(KEY + 1).weight], atol=1e-6)


def test_label_smoothing():
    one_hot = np.eye(4)[Y]
    soft, binary = 0.8 * one_hot + 0.05, 0.8 * one_hot + 0.1
    for loss, targets, expected in (
        (CROSS_ENTROPY, Y, -(soft * log_softmax(X, 1)).sum(1)),
        (optax.softmax_cross_entropy, one_hot, -(soft * log_softmax(X, 1)).sum(1)),
        (
            optax.sigmoid_binary_cross_entropy,
            one_hot,
            -binary * log_expit(X) - (1 - binary) * log_expit(-X),
        ),
        (lambda x, y, label_smoothing: x * label_smoothing, Y, 0.2 * X),
    ):
        result = jax.jit(make_workload(GAIN, loss, (X, targets)).loss_fn)(targets, X, None, 0.2)
        np.testing.assert_allclose(result["per_example"], expected, rtol=1e-5)
        assert result["n_valid_examples"] == expected.size


def test_an_evaluation_is_the_weighted_mean_over_tokens():
    x, weights = X.reshape(50, 4, 4), (Y > 0).reshape(50, 4)
    y = np.where(weights, np.roll(Y, 1).reshape(50, 4), -100)
    data = {"tokens": x, "labels": y, "weights": weights}
    workload = make_workload(GAIN, CROSS_ENTROPY, data, validation=data, test=[data])
    result = workload.eval_model(16, *workload.init_model_fn(KEY), KEY, "", None, 0)
    losses = -log_softmax(x[weights], 1)[np.arange(weights.sum()), y[weights]]
    for split in ("train", "validation", "test"):
        assert result[f"{split}/loss"] == pytest.approx(losses.mean(), 1e-5)
        assert result[f"{split}/accuracy"] == pytest.approx((x.argmax(2) == y)[weights].mean())
    assert not workload.has_reached_validation_target({"validation/accuracy": 1.0})


def test_a_metric_of_ones_own():
    def error(x, y):
        return abs(x - y)

    options = {"metric": error, "higher_is_better": False, "target": 0.5, "roles": {"*": "head"}}
    workload = make_workload(GAIN, optax.squared_error, (X, X + 2), **options)
    result = workload.eval_model(16, *workload.init_model_fn(KEY), KEY, "", None, 0)
    assert [result["validation/error"], result["validation/loss"]] == pytest.approx([2, 4])
    assert not workload.has_reached_validation_target(result)
    assert workload.has_reached_validation_target({"validation/error": 0.4})
    assert workload.roles == {"*": "head"}


def pairs():
    return ((X[i : i + 48], Y[i : i + 48]) for i in range(0, 200, 48))


@pytest.mark.parametrize(
    "data",
    [(X, Y), [X.tolist(), list(Y)], {"image": X, "label": Y}, pairs, pairs(), list(pairs())],
)
def test_training_sees_all_but_the_held_out_examples_in_every_trial(data):
    workload = make_workload(GAIN, CROSS_ENTROPY, data)
    held_out = workload.splits("")["validation"]["inputs"]
    queues = (workload._build_input_queue(KEY, "train", "", 30) for _ in range(2))
    first, second = (np.concatenate([next(q)["inputs"] for _ in range(12)]) for q in queues)
    np.testing.assert_array_equal(first, second)
    assert first.dtype == np.float32 and len(held_out) == 20
    for epoch in (first[:180], first[180:]):
        assert sorted([*epoch[:, 0], *held_out[:, 0]]) == sorted(X[:, 0].astype(np.float32))


@given(st.lists(st.integers(0, 6), max_size=5), st.integers(1, 9), st.integers(0, 4))
def test_a_stream_is_cut_to_any_size(sizes, size, held_out):
    numbers = np.arange(sum(sizes) + 5)
    parts = np.split(numbers, np.cumsum(sizes, dtype=int))
    stream = Stream(((part, part) for part in parts), "data", columns={})
    first = dict.fromkeys(("inputs", "targets"), numbers[:held_out].astype(np.int32))
    batches = itertools.islice(stream.batches(size, [0], set(fingerprints(first))), 8)
    expected = np.resize(numbers[held_out:], (8, size))
    np.testing.assert_array_equal([batch["targets"] for batch in batches], expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": (X, Y[:9])}, "inputs has 200, targets has 9"),
        ({"data": X}, r"Give \(inputs, targets\)"),
        ({"data": {"a": X, "b": Y}}, "has the keys a, b"),
        ({"data": (X[:1], Y[:1])}, "leaves none to train on"),
        ({"data": (X, Y.astype(str))}, "Encode them as numbers"),
        ({"data": ([[1], [1, 2]], [0, 1])}, "rows of different lengths"),
        ({"data": (X, Y + 2**40)}, "integers beyond int32"),
        ({"data": (X, Y + 1)}, "labels run from 1 to 4"),
        ({"data": (X, Y, X)}, "one weight for each example"),
        ({"data": iter([])}, "gives no batch"),
        ({"data": iter([(X, Y), (X[:, :2], Y)])}, "Pad or reshape"),
        ({"validation": (X[:, :2], Y)}, "validation has examples of shapes"),
        ({"validation": (X[:0], Y[:0])}, "validation split has no examples"),
        ({"validation": 0}, "Give a fraction"),
        ({"loss": lambda x, y: CROSS_ENTROPY(x, y).mean()}, "without taking its mean"),
        ({"loss": lambda x, y: x[:, :1] - y}, "every example with every other"),
        ({"loss": lambda x, y: x - y}, r"float32\[batch,4\] and targets int32\[batch\]"),
        ({"metric": "f1"}, "give 'accuracy' or 'loss'"),
        ({"metric": CROSS_ENTROPY}, "higher_is_better"),
        ({"model": nn.Dense}, "Give an instance"),
        ({"model": "mlp"}, "The model is a str"),
        ({"model": GAIN[0]}, r"returns a dict.*\(init, apply\)"),
        ({"model": (GAIN[0], lambda p, x: x @ jnp.ones(3))}, r"fails on examples of shape \(4,\)"),
        ({"steps": 0.5}, "steps is 0.5"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ShimError, match=message):
        make_workload(**{"model": GAIN, "loss": CROSS_ENTROPY, "data": (X, Y), **changes})


def test_types_of_any_pytree():
    eqx, nnx = pytest.importorskip("equinox"), nets.nnx_or_skip()
    dense, rngs = {"kernel": X, "bias": Y}, nnx.Rngs(0)
    norms = (eqx.nn.LayerNorm(2), nnx.state(nnx.LayerNorm(2, rngs=rngs)))
    params = {"Layers": [dense], "numbered": {0: dense}, "ln": norms}
    types = param_utils.jax_param_types(param_utils.jax_param_shapes(params))
    assert [kind.name for kind in jax.tree.leaves(types["ln"])] == [
        f"LAYER_NORM_{name}" for name in ("SCALE", "BIAS", "BIAS", "SCALE")
    ]
    expected = {"kernel": spec.ParameterType.WEIGHT, "bias": spec.ParameterType.BIAS}
    assert (types["layers"], types["numbered"]) == ([expected], {0: expected})


FILE = """
import jax, numpy as np, optax
from algoperf_shim.workloads import make_workload
data = (np.arange(40.0), np.arange(40.0) / 2)
init = lambda key: np.float32(1)
plain = make_workload((init, lambda p, x: p * x), optax.l2_loss, data, steps=6, batch_size=8)
noisy = make_workload((init, lambda p, x, key: p * jax.random.normal(key, x.shape)),
                      optax.l2_loss, data)
"""


@pytest.mark.devices
def test_a_file_runs_with_its_own_steps_and_batch_size(shim, tmp_path):
    (tmp_path / "mnist.py").write_text(FILE)  # Submissions have a batch size for this name.
    with pytest.raises(ShimError, match="defines plain, noisy"):
        load_workload("mnist.py")
    shim("run", "--workload=mnist.py:plain")
    folder = tmp_path / "experiments/nadamw/mnist_plain_jax/trial_1"
    assert json.loads((folder / "outcome.json").read_text())["steps"] == 6
    assert json.loads((folder / "flags_0.json").read_text())["batch_size"] == 8


def test_check_finds_noise_in_evaluation(shim, tmp_path):
    (tmp_path / "mine.py").write_text(FILE)
    printed = shim("check", "--workload=mine.py:noisy", status=1)
    assert "Two evaluations of the same weights differ" in printed and "Failures: 1." in printed


@pytest.fixture(params=["nnx_model", "equinox_model"])
def example(request):
    nets.nnx_or_skip() if request.param == "nnx_model" else pytest.importorskip("equinox")
    return ROOT / "examples" / f"{request.param}.py"


@pytest.mark.slow
@pytest.mark.once
def test_the_examples_are_explained_and_checked(shim, example):
    assert "head/" in shim("explain", f"--workload={example}")
    assert "Failures: 0. Warnings: 0." in shim("check", f"--workload={example}")


@pytest.mark.slow
def test_the_examples_resume_in_bfloat16_and_reach_their_targets(shim, tmp_path, example):
    command = ("run", f"--workload={example}", "--submission_path=schedule_free")
    shim(*command, "--hparam=precision=bf16", "--max_global_steps=5")
    assert "target reached" in shim(*command, "--hparam=precision=bf16", "--resume_last_run")
    (log,) = tmp_path.rglob("eval_measurements.csv")
    last = read_csv(log)[-1]
    assert float(last["validation/accuracy"]) >= 0.95 and last["preemption_count"] == "1"
