"""The parts of sprint that follow the run, against their formulas in NumPy."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from submissions import optim
from submissions.core import Settings
from submissions.core.schedule import learning_rate, timeline_of
from submissions.optim import pacing
from submissions.optim.applied import applied_rate
from submissions.optim.role import Role
from submissions.optim.schedules import warmup_inverse

from ..support import TOY, Run, assert_close, distance

sizes = st.floats(1e-6, 1e6)


def after(pairs, clip=1e-3, reach=None):
    """Returns the rate's factor and the gradient's size, after these stakes and norms."""
    weigh, role = pacing.scale_by_typical_norm(clip), Role("head", (1, 2), "io")
    descend = pacing.scale_by_paced_rate(1.0, role, (0.2, 2), reach or 1, reach is not None)
    unit = np.array([[0.6, 0.8]], "f")
    first, second = weigh.init(None), descend.init(unit)._replace(has_new_head=np.float32(0))
    for stake, norm in pairs:
        grad, weights = unit * np.float32(norm), unit * np.float32(stake / (norm or 1))
        weighed, first = weigh.update(grad, first)
        step, second = descend.update(np.ones((1, 2), "f"), second, weights, grad=grad)
    assert step[0, 0] == -applied_rate(second, None)
    return -step[0, 0], np.linalg.norm(np.float64(weighed))


@settings(max_examples=20)
@given(st.lists(st.tuples(sizes, sizes), min_size=1, max_size=5), st.sampled_from([1e-3, np.inf]))
def test_the_factor_and_the_weight_follow_the_running_means(pairs, clip):
    stake, norm = np.average(pairs, axis=0, weights=0.97 ** -np.arange(len(pairs)))
    expected = (
        np.clip((8.8514 * stake / norm) ** 0.75, 0.2, 2),
        min(norm, clip) * min(pairs[-1][1] / norm / 3, 1),
    )
    assert after(pairs, clip) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([(0, 0)], 0.2),
        ([(0, 1)], 0.2),
        ([(1, 1e12), (1, 0)], 0.2),
        ([(-1, 3.7 ** (5 / 3) * 2 ** (4 / 3))], 0.5),
    ],
)
def test_odd_weights_and_gradients_leave_the_rate_finite(pairs, expected):
    for clip in (1e-3, np.inf):
        factor, size = after(pairs, clip)
        assert factor == pytest.approx(expected) and np.isfinite(size)


def test_in_fine_tuning_a_step_goes_only_its_reach_along_the_gradient():
    assert after([(1, 5)], reach=0.07)[0] * (0.6 + 0.8) == pytest.approx(0.07)


def test_each_small_matrix_of_a_stack_is_slowed_by_its_own_size():
    weights = np.array([1, 0.14, 0.035, 0], "f")[:, None, None] * np.ones((4, 16, 2), "f")
    role = Role("hidden", weights.shape, "sio")
    found = pacing.scale_by_weight_size(role).update(np.ones_like(weights), (), weights)[0]
    np.testing.assert_allclose(found[:, 0, 0], [1, 1, 0.5, 0.03**0.5], rtol=1e-5)


@settings(max_examples=10)
@given(st.integers(256, 500), st.integers(250, 900))
def test_a_wide_matrix_takes_a_step_of_the_spectral_norm_that_suits_it(fan_in, fan_out):
    signs = np.sign(np.random.default_rng(0).normal(size=(fan_in, fan_out))).astype("f")
    step = pacing.scale_by_shape(Role("hidden", signs.shape, "io")).update(signs, ())[0]
    assert np.linalg.norm(step, 2) == pytest.approx(16 * (fan_out / fan_in) ** 0.5, rel=0.05)


def test_the_decay_spares_the_weights_that_the_update_enlarges():
    decay = pacing.cautious_decay(optax.add_decayed_weights(0.5), 0.2)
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


@pytest.mark.slow
@pytest.mark.once
def test_sprint_goes_on_improving_after_its_hint():
    """A schedule that ends at the hint gains only what the average still had to catch up on."""

    def gain(keys):
        run = Run("sprint", keys)
        at_hint = run.train(TOY.step_hint).prepare_for_eval().loss()
        return at_hint / run.train(3 * TOY.step_hint).prepare_for_eval().loss()

    assert gain({}) > 1.25 > gain({"schedule": "quadratic"})


def test_the_unit_and_the_offset_of_the_loss_change_nothing():
    start = {"w": np.full((4, 3), 0.3, "f")}
    target = np.arange(12, dtype="f").reshape(4, 3) ** 0.5
    optimizer = optim.sprint(100, max_preconditioner_dim=1)

    @jax.jit
    def trained(unit, offset=0.0):
        def step(carry, _):
            loss, grads = jax.value_and_grad(lambda p: unit * ((p["w"] - target) ** 2).sum())(
                carry[0]
            )
            updates, state = optimizer.update(grads, carry[1], carry[0], value=loss + offset)
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (start, optimizer.init(start)), length=30)[0][0]

    assert distance(trained(1.0), start) > 0.3
    assert_close(trained(1000.0, -3e4), trained(1.0), atol=1e-4)
