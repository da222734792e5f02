import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from submissions import optim
from submissions.core import Settings
from submissions.core.schedule import learning_rate, phases_of
from submissions.optim.schedules import warmup_inverse

from ..support import TOY, Run

STEPS = np.arange(400)
peaks, counts = st.floats(1e-5, 5), st.integers(1, 150)


@given(peaks, st.integers(0, 100), counts, st.floats(0, 1))
def test_cosines_match_optax(peak, warmup, decay, end):
    expected = optax.warmup_cosine_decay_schedule(0, peak, warmup, warmup + decay, end * peak)(
        np.asarray(STEPS, np.float32)
    )
    for schedule in (
        optim.warmup_cosine(peak, warmup, decay, end),
        optim.gpt3_schedule(warmup, decay, peak, end * peak),
    ):
        np.testing.assert_allclose(schedule(STEPS), expected, atol=1e-6 * peak)


@given(peaks, counts, st.floats(0, 1))
def test_the_quadratic_decay_matches_optax(peak, decay, end):
    expected = optax.polynomial_schedule(peak, end * peak, 2, decay, transition_begin=10)(STEPS)
    found = optim.warmup_quadratic(peak, 10, decay, end)(STEPS)
    np.testing.assert_allclose(found[10:], expected[10:], atol=1e-6 * peak)


@given(peaks, counts, counts, counts, st.floats(0, 1))
def test_straight_schedules_join_their_corners(peak, warmup, stable, decay, end):
    def check(schedule, corners, rates):
        expected = np.interp(STEPS, np.cumsum(corners), rates)
        np.testing.assert_allclose(schedule(STEPS), expected, atol=1e-6 * peak)

    check(optim.warmup_constant(peak, warmup), [0, warmup], [0, peak])
    wsd = optim.warmup_stable_decay(peak, warmup, stable, decay, end)
    check(wsd, [0, warmup, stable, decay], [0, peak, peak, end * peak])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"warmup_factor": 0.1}, {0: 0, 5: 0.5, 10: 1, 55: 0.5, 100: 0}),
        ({"warmup_steps": 0, "end_factor": 0.2}, {0: 1, 50: 0.6, 100: 0.2}),
        ({"warmup_factor": 0.2, "step_hint_factor": 0.5}, {10: 1, 30: 0.5, 50: 0, 90: 0}),
        ({"warmup_steps": 400}, {100: 0.25}),
        ({"warmup_steps": 4, "schedule": "constant"}, {2: 0.5, 100: 1}),
        ({"warmup_steps": 20, "schedule": "linear", "decay_steps_factor": 0.5}, {40: 0.5, 60: 0}),
        (
            {"warmup_steps": 20, "schedule": "wsd", "cooldown_factor": 0.25},
            {80: 1, 90: 0.5, 100: 0},
        ),
    ],
)
def test_the_logged_learning_rate_follows_the_hyperparameters(keys, expected):
    rows = Run("adamw", {"learning_rate": 0.01, **keys}).train(101).prepare_for_eval().log.rows
    assert {s: 100 * rows[s]["learning_rate"] for s in expected} == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize("schedule", ["cosine", "linear", "quadratic", "wsd"])
def test_a_decay_that_has_no_steps_left_ends_at_once(schedule):
    settings = Settings(learning_rate=1, warmup_factor=1, end_factor=0.25, schedule=schedule)
    timeline = phases_of(settings, TOY)
    rates = [learning_rate(settings, timeline, np.int32(step)) for step in (50, 100, 101, 500)]
    assert rates == pytest.approx([0.5, 1, 0.25, 0.25])


@given(st.floats(1e-5, 5), st.integers(1, 100), st.integers(1, 1000), st.floats(0, 1))
def test_the_inverse_schedule_passes_its_marks(peak, warmup, decay, end):
    steps = [0, warmup / 2, *(warmup + decay * x for x in (0, 1 / 7, 1, 4))]
    expected = [0, 0.5, *(end + (1 - end) / n for n in (1, 2, 8, 16))]
    found = warmup_inverse(peak, warmup, decay, end)(np.array(steps))
    np.testing.assert_allclose(found / peak, expected, atol=1e-4)


def test_only_the_clock_ends_the_inverse_schedule():
    keys = Settings(learning_rate=1, warmup_factor=0, schedule="inverse")
    timeline = phases_of(keys, TOY)
    rates = [learning_rate(keys, timeline, np.int32(400), used) for used in (None, 0.8, 0.9, 1.1)]
    assert rates == pytest.approx([1 / 16, 1 / 16, 1 / 32, 0])
