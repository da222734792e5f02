import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from submissions import optim, sprint
from submissions.core import Settings
from submissions.core.features.output_layers import first_settings
from submissions.core.hyperparameters import fields_of
from submissions.core.settings import resolve_settings
from submissions.optim import tiled_soap
from submissions.optim.sprint import CONSTANTS

from ..described import Described
from ..support import TOY, Run, assert_close
from ..toy import Toy, make_batch
from .test_numerics import matrix
from .test_references import follows, in_optax, in_torch, needs

shape_lists = st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=3)


@settings(max_examples=10)
@given(shape_lists, st.floats(0, 30))
def test_blocks_of_one_shape_hold_each_entry_once_go_back_and_keep_to_the_budget(shapes, side):
    matrices = [1 + abs(matrix(i, *shape)) for i, shape in enumerate(shapes)]
    block = tiled_soap.block_shape(shapes, side)
    count = tiled_soap.block_count(shapes, block)
    stack = jax.jit(lambda m: tiled_soap.to_blocks(m, (count + 1, *block)))(matrices)
    entries = sum(m.size for m in matrices)
    assert np.count_nonzero(stack) == entries
    assert count * (sum(block) / 2) ** 3 <= max(side, 1) * entries
    assert_close(jax.jit(lambda s: tiled_soap.from_blocks(s, matrices))(stack), matrices)


def test_qhadam_follows_pytorch_optimizer():
    make = needs("pytorch_optimizer").QHAdam
    expected = in_torch(lambda p: make(p, 0.01, (0.9, 0.99), nus=(0.75, 1.0), eps=1e-8))
    follows(in_optax(optax.chain(optim.scale_by_qhadam(), optax.scale(-0.01))), expected)


def textbook_directions(gradients):
    """In float64, with the momentum and the factors in the weights' own coordinates."""
    left = right = np.eye(6)
    m = v = rows = columns = 0
    for t, g in enumerate(gradients.astype(float), 1):
        m = 0.9 * m + 0.1 * g
        v = 0.95 * v + 0.05 * (left.T @ g @ right) ** 2
        mixed = left.T @ (0.75 * m / (1 - 0.9**t) + 0.25 * g) @ right
        yield left @ (mixed / (np.sqrt(v / (1 - 0.95**t)) + 1e-8)) @ right.T
        rows, columns = 0.97 * rows + 0.03 * g @ g.T, 0.97 * columns + 0.03 * g.T @ g
        if t <= 20 or t % 10 == 0:
            new_left, new_right = np.linalg.qr(rows @ left)[0], np.linalg.qr(columns @ right)[0]
            v = (new_left.T @ left) ** 2 @ v @ (right.T @ new_right) ** 2
            left, right = new_left, new_right


def test_tiled_soap_follows_the_textbook_form_on_each_block():
    gradients = np.random.default_rng(0).normal(size=(50, 6, 24)).astype("f")
    gradients[0] += np.tile(5 * np.eye(6), 4)  # Rounding must not be what picks the first basis.
    transform = optim.scale_by_tiled_soap()
    state, update, found = transform.init([gradients[0]]), jax.jit(transform.update), []
    for g in gradients:
        (direction,), state = update([g], state)
        found.append(direction)
    expected = [list(textbook_directions(part)) for part in np.split(gradients, 4, axis=2)]
    # Directions are of size 1, and the shift that steadies the iteration is 1e-6 of a factor.
    assert_close(np.array(found), np.concatenate(expected, axis=2), atol=2e-4)


def test_the_first_step_of_each_parameter_has_its_documented_size():
    """The gradient is 1 throughout, so each entry of the first direction is 1."""
    rows = [
        ("embed/embedding", (50, 2), "EMBEDDING"),
        ("narrow/kernel", (8, 8), "WEIGHT"),
        ("narrow/bias", (8,), "BIAS"),
        ("small/kernel", (16, 8), "WEIGHT"),
        ("wide/kernel", (2048, 2), "WEIGHT"),
        ("zero/kernel", (8, 8), "WEIGHT"),
    ]
    workload = Described({"params": rows, "output_keys": [], "step_hint": 700})
    values = {"small": 0.125, "zero": 0}
    start = {
        name: {key: np.full(x.shape, values.get(name, 1), "f") for key, x in layer.items()}
        for name, layer in workload.params.items()
    }
    workload.init_model_fn = lambda rng: (start, None)
    workload.model_fn = lambda params, *_, **__: (sum(map(jnp.sum, jax.tree.leaves(params))), None)
    workload.loss_fn = lambda logits_batch, **_: {"summed": logits_batch, "n_valid_examples": 1}
    keys = {"warmup_steps": 0, "weight_decay": 0, "learning_rate": 0.01}
    run = Run("sprint", keys, workload).step()
    moved = jax.tree.map(lambda a, b: float(np.mean(a - b)) / 0.01, start, run.params)
    assert jax.tree.leaves(moved) == pytest.approx([1, 1, 1, 0.5 / 0.7, 0.25, 0.1], rel=1e-3)
    rest = jax.tree.leaves(run.state["optimizer"]["direction"].rest.mu)
    assert [x.shape for x in rest] == [(50, 2), (8,)]


def test_each_layer_of_a_stack_takes_a_step_of_its_own_size():
    scales = np.array([1, 0.125, 0], "f")
    params = {"kernel": scales[:, None, None] * np.ones((3, 16, 2), "f")}
    params["bias"] = scales[:, None] * np.ones((3, 2), "f")
    roles = {"kernel": "hidden:sio", "bias": "bias"}
    optimizer = optim.sprint(100, optax.constant_schedule(1), roles=roles, weight_decay=0)
    steps, _ = optimizer.update(jax.tree.map(np.ones_like, params), optimizer.init(params), params)
    np.testing.assert_allclose(steps["kernel"][:, 0, 0], [-1, -0.5 / 0.7, -0.1], rtol=1e-4)
    np.testing.assert_allclose(steps["bias"][:, 0], [-1, -0.125 / 0.7, -0.1], rtol=1e-4)


@pytest.mark.parametrize("steps", [20, 150, 500, 5000])
def test_a_weight_whose_gradient_stays_zero_comes_to_rest(steps):
    """So it is with the row of a rare token, or with a unit that has died."""
    params = {"embedding": np.ones((4, 2), "f"), "kernel": np.ones((2, 2), "f")}
    optimizer = optim.sprint(steps, optax.constant_schedule(1), weight_decay=0, fine_tuning=False)

    def step(state, gradient):
        grads = jax.tree.map(lambda x: gradient * x, params)
        updates, state = optimizer.update(grads, state, params)
        return state, jnp.array([jnp.abs(x).max() for x in jax.tree.leaves(updates)])

    sizes = jax.lax.scan(step, optimizer.init(params), np.eye(200, dtype="f")[0])[1]
    assert (sizes[1:] <= sizes[:1]).all() and (sizes[-1] < 0.01 * sizes[0]).all()


def test_it_has_at_most_ten_hyperparameters_of_its_own_and_fifteen_constants():
    own = fields_of(sprint.SprintSettings).keys() - fields_of(Settings).keys()
    assert len(own) <= 10
    assert len(CONSTANTS) + 2 <= 15  # The schedule has one more, and so has fine-tuning.


@pytest.mark.parametrize(("metric", "examples"), [("accuracy", 100), ("wer", 10**9), ("ppl", 0)])
def test_neither_the_metric_nor_the_size_of_the_data_changes_a_setting(metric, examples):
    def settings_on(workload):
        start = jax.eval_shape(workload.init_model_fn, jax.random.PRNGKey(0))
        return first_settings(sprint.SprintSettings, None, workload, *start, make_batch(0))

    other = type("Other", (Toy,), {"target_metric_name": metric, "num_train_examples": examples})
    found = settings_on(other())
    assert found == settings_on(TOY) and (found.label_smoothing, found.norm_batch_size) == (0, 0)


@pytest.mark.slow
@pytest.mark.once
def test_sprint_goes_on_improving_after_its_hint():
    """A schedule that ends at the hint gains only what the average still had to catch up on."""

    def gain(keys):
        run = Run("sprint", keys)
        at_hint = run.train(TOY.step_hint).prepare_for_eval().loss()
        return at_hint / run.train(3 * TOY.step_hint).prepare_for_eval().loss()

    assert gain({}) > 1.25 > gain({"schedule": "quadratic"})


def test_a_given_value_replaces_its_rule_and_a_factor_scales_either():
    workload = Described({"params": [], "output_keys": [], "step_hint": 70_000})
    keys = {"weight_decay": 0.5, "weight_decay_factor": 2, "learning_rate_factor": 3}
    found = resolve_settings(sprint.SprintSettings, {**keys, "step_hint_factor": 0.1}, workload, {})
    assert (found.weight_decay, found.learning_rate) == (
        1,
        pytest.approx(0.189 * (500 / 7000) ** 0.45),
    )
    # It applies the factors once.
    assert resolve_settings(sprint.SprintSettings, found, workload, {}) == found


def test_the_first_weights_decide_on_fine_tuning_for_the_whole_trial(caplog):
    class Trained(Toy):
        def init_model_fn(self, rng):
            params, state = super().init_model_fn(rng)
            return jax.tree.map(lambda p: p + p[..., :1] * p[:1] * 9, params), state

    drawn, trained = Run("sprint", {}), Run("sprint", {}, Trained())
    assert (drawn.rest.settings.fine_tuning, trained.rest.settings.fine_tuning) == (False, True)
    assert caplog.text.count("Sprint is fine-tuning") == 1
    drawn.step().workload = trained.workload
    assert drawn.resumed().step().rest.settings.fine_tuning is False


def test_giving_the_rules_own_numbers_changes_nothing():
    ruled = Run("sprint", {})
    keys = {key: getattr(ruled.rest.settings, key) for key in ("learning_rate", "weight_decay")}
    assert_close(Run("sprint", keys).train(8).params, ruled.train(8).params)
