"""The parts of sprint that follow the run, against their formulas in NumPy."""

import jax
import numpy as np
import optax
import pytest
from flax import serialization
from hypothesis import given, settings
from hypothesis import strategies as st

from submissions import optim, sprint
from submissions.core import Settings
from submissions.core.schedule import learning_rate, timeline_of
from submissions.optim import pacing
from submissions.optim.role import Role
from submissions.optim.schedules import warmup_inverse

from ..support import TOY, Run, assert_close, distance

sizes = st.floats(1e-6, 1e6)


def levels_after(pairs):
    levels = pacing.new_levels()
    for loss, norm in pairs:
        levels = pacing.with_step(levels, loss, norm)
    return levels


@settings(max_examples=20)
@given(st.lists(st.tuples(sizes, sizes), min_size=1, max_size=5), st.sampled_from([1e-3, np.inf]))
def test_the_factor_and_the_weight_follow_the_running_means(pairs, clip):
    loss, norm = np.average(pairs, axis=0, weights=0.97 ** -np.arange(len(pairs)))
    levels, last = levels_after(pairs), pairs[-1][1]
    expected = np.clip(np.cbrt(loss / norm), 0.2, 2)
    assert pacing.rate_factor(levels, 1 / 3, 2) == pytest.approx(expected, rel=1e-4)
    size = min(last, clip) * pacing.gradient_weight(levels, last, clip)
    assert size == pytest.approx(min(norm, clip) * min(last / norm / 3, 1), rel=1e-4)


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([(None, 1)], 0.7),
        ([(0, 0)], 0.7),
        ([(1, 0)], 2),
        ([(1, 1e12), (1, 0)], 0.2),
        ([(-1, 8)], 0.5),
        ([(1, 8), (np.inf, 8), (np.nan, 8)], 0.5),
    ],
)
def test_odd_losses_and_gradients_leave_the_rate_finite(pairs, expected):
    levels = levels_after(pairs)
    assert pacing.rate_factor(levels, 1 / 3, 2) == pytest.approx(expected)
    for clip in (1e-3, np.inf):
        assert np.isfinite(pacing.gradient_weight(levels, pairs[-1][1], clip))


def test_each_small_matrix_of_a_stack_is_slowed_by_its_own_size():
    weights = np.array([1, 0.14, 0.035, 0], "f")[:, None, None] * np.ones((4, 16, 2), "f")
    role = Role.of("hidden", weights.shape, "sio", "")
    found = pacing.slowed_if_small(np.ones_like(weights), weights, role, 0.5)
    np.testing.assert_allclose(found[:, 0, 0], [1, 1, 0.5, 0.03**0.5], rtol=1e-5)


def test_the_decay_spares_the_weights_that_the_update_enlarges():
    decay = pacing.cautious(optax.add_decayed_weights(0.5), 0.2)
    weights, updates = np.array([2, 2, -2, -2, 2], "f"), np.array([1, -1, 1, -1, 0], "f")
    found = decay.update(updates, decay.init(weights), weights)[0]
    np.testing.assert_allclose(found, [1.2, -1, 1, -1.2, 0.1], rtol=1e-6)


@given(st.floats(1e-5, 5), st.integers(1, 100), st.integers(1, 1000), st.floats(0, 1))
def test_the_inverse_schedule_passes_its_marks(peak, warmup, decay, end):
    steps = [0, warmup / 2, *(warmup + decay * x for x in (0, 1 / 7, 1, 4))]
    expected = [0, 0.5, *(end + (1 - end) / n for n in (1, 2, 8, 16))]
    found = warmup_inverse(peak, warmup, decay, end)(np.array(steps))
    np.testing.assert_allclose(found / peak, expected, atol=1e-4)


def test_only_the_clock_ends_the_inverse_schedule():
    keys = Settings(learning_rate=1, warmup_factor=0, schedule="inverse")
    timeline = timeline_of(keys, TOY)
    rates = [learning_rate(keys, timeline, np.int32(400), used) for used in (None, 0.8, 0.9, 1.1)]
    assert rates == pytest.approx([1 / 16, 1 / 16, 1 / 32, 0])


def test_sprint_goes_on_improving_after_its_hint():
    run = Run("sprint", {})
    losses = [run.train(n * TOY.step_hint).prepare_for_eval().loss() for n in (1, 1, 2)]
    assert losses[2] < losses[1] < losses[0]  # At one, two and four times the hint.


def test_the_unit_of_the_loss_changes_nothing():
    start = {"w": np.full((4, 3), 0.3, "f")}
    target = np.arange(12, dtype="f").reshape(4, 3) ** 0.5
    optimizer = optim.sprint(100, max_preconditioner_dim=1)

    @jax.jit
    def trained(unit):
        def step(carry, _):
            loss, grads = jax.value_and_grad(lambda p: unit * ((p["w"] - target) ** 2).sum())(
                carry[0]
            )
            updates, state = optimizer.update(grads, carry[1], carry[0], value=loss)
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (start, optimizer.init(start)), length=30)[0][0]

    assert distance(trained(1.0), start) > 0.3
    assert_close(trained(1000.0), trained(1.0), atol=1e-4)


def test_a_checkpoint_without_levels_resumes_in_the_official_form():
    old = Run("sprint", {"learning_rate": 0.01}).train(5).prepare_for_eval()
    new = Run(sprint, {})
    saved = serialization.to_bytes(old.snapshot())
    trees = serialization.from_bytes(new.snapshot(), saved)
    new.state, new.params, new.model_state = jax.tree.map(lambda x: np.stack([x]), trees)
    new.global_step = 5
    assert new.train(2).state["step"] == 7
    assert new.state["optimizer"][1][0] == pytest.approx(1 - 0.97**2)
