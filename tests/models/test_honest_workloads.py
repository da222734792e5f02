"""`make_workload` gets a loss, a metric and a held-out split right, or refuses."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from algoperf_shim.errors import ShimError
from algoperf_shim.runner.plan.loading import load_submission
from algoperf_shim.runner.plan.options import Options
from algoperf_shim.runner.plan.tuning import adapt_to_workload
from algoperf_shim.workloads import make_workload

pytestmark = pytest.mark.usefixtures("other_peoples_code")
X = np.random.default_rng(0).normal(size=(640, 3)).astype("f")
Y, INTEGERS = X.argmax(-1), optax.softmax_cross_entropy_with_integer_labels


def model(outputs=3):
    return lambda key: {"w": jnp.eye(3)[:, :outputs]}, lambda p, x: x @ p["w"]


def squared(outputs, targets):
    return ((outputs - targets) ** 2).mean(-1)


@pytest.mark.parametrize(
    ("outputs", "loss", "targets", "message"),
    [
        (1, squared, X[:, 0], "pairs every example"),
        (3, optax.softmax_cross_entropy, Y[:, None], "outputs' shape"),
        (3, lambda o, t: optax.softmax_cross_entropy(o, t), Y[:, None], "outputs' shape"),
        (3, optax.softmax_cross_entropy, X > 0, "sum to 1"),
        (1, optax.sigmoid_binary_cross_entropy, np.sign(X[:, :1]), "between 0 and 1"),
        (3, lambda o, t: INTEGERS(o, t), Y + 1, "Number the classes from 0"),
    ],
)
def test_labels_that_would_give_a_wrong_loss_are_refused(outputs, loss, targets, message):
    with pytest.raises(ShimError, match=message):
        make_workload(model(outputs), loss, (X, targets))


def test_a_loss_that_lines_its_shapes_up_itself_is_taken():
    workload = make_workload(model(1), lambda o, t: (o[:, 0] - t) ** 2, (X, X[:, 0]))
    key = jax.random.PRNGKey(0)
    assert (
        workload.eval_model(64, *workload.init_model_fn(key), key, "", "", 0)["validation/loss"]
        == 0
    )
    with pytest.raises(ShimError, match="label_smoothing would have no effect"):
        configuration = {"label_smoothing": 0.1}
        adapt_to_workload(
            configuration, Options(hparams=configuration), load_submission("adamw"), workload
        )


@pytest.mark.parametrize("shuffles", [False, True])
def test_a_streams_held_out_examples_stand_for_all_and_are_never_trained_on(shuffles):
    def batches(seed):
        order = np.random.RandomState(seed).permutation(640) if shuffles else np.argsort(Y)
        return ((X[rows], Y[rows]) for rows in order.reshape(-1, 32))

    workload = make_workload(model(), INTEGERS, batches)
    held_out = workload.splits("")["validation"]
    queue = workload._build_input_queue(jax.random.PRNGKey(0), "train", "", 64)
    trained = np.concatenate([batch["inputs"] for batch in itertools.islice(queue, 27)])
    assert len(held_out["targets"]) == 64 and set(held_out["targets"]) == {0, 1, 2}
    assert set(trained[:, 0]) == set(X[:, 0]) - set(held_out["inputs"][:, 0])


def test_a_stream_that_augments_or_never_ends_must_say_more():
    with pytest.raises(ShimError, match="other examples each time"):
        make_workload(model(), INTEGERS, lambda seed: iter([(X + seed, Y)]))
    with pytest.raises(ShimError, match="Pass `steps`"):
        make_workload(model(), INTEGERS, lambda: itertools.repeat((X, Y)), validation=(X, Y))


def test_a_long_stream_gets_ten_epochs_and_its_late_labels_are_checked():
    batches = [(X, Y)] * 40 + [(X, Y + 1)]
    workload = make_workload(model(), INTEGERS, batches, validation=(X, Y), batch_size=64)
    assert workload.step_hint == 10 * 41 * 10
    with pytest.raises(ShimError, match="Number the classes from 0"):
        list(
            itertools.islice(
                workload._build_input_queue(jax.random.PRNGKey(0), "train", "", 640), 41
            )
        )
