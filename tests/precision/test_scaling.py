import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from submissions import precision
from submissions.precision import fp8
from submissions.precision.loss_scale import parse_loss_scale

from .test_autocast import W, X, error


@given(st.lists(st.booleans(), max_size=30), st.integers(1, 3))
def test_a_dynamic_scale_follows_its_rule_within_its_bounds(finite_steps, interval):
    scaler = precision.DynamicLossScale(8, 4, 0.5, interval, min_scale=2, max_scale=64)
    state, expected, streak = scaler.init(), 8, 0
    for finite in finite_steps:
        state = scaler.update(state, finite)
        streak = streak + 1 if finite else 0
        if not finite:
            expected = max(expected / 2, 2)
        elif streak % interval == 0:
            expected = min(expected * 4, 64)
        assert scaler.value(state) == expected and scaler.value(state).dtype == np.float32


@pytest.mark.parametrize(
    "scaler", [precision.StaticLossScale(2**20), precision.DynamicLossScale(2**20)]
)
def test_scaling_saves_gradients_that_float16_would_flush(scaler):
    def gradient(scaler):
        model, state = precision.autocast(lambda w: X @ w, "fp16"), scaler.init()
        return scaler.unscale(
            state, jax.grad(lambda w: scaler.scale(state, 1e-9 * model(w).sum()))(W)
        )

    assert not gradient(precision.StaticLossScale(1)).any()
    assert error(gradient(scaler), 1e-9 * X.T @ np.ones_like(X)) < 2e-3


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("auto", "dynamic"),
        (0, "from"),
        (True, "number"),
        ({"init": 1}, "initial_scale"),
        ({"backoff_factor": 2}, "backoff_factor"),
        ({"growth_interval": 1.5}, "whole"),
        ({"initial_scale": 2**30}, "max_scale"),
    ],
)
def test_bad_loss_scales(value, message):
    with pytest.raises(ValueError, match=message):
        parse_loss_scale(value)


@given(
    st.floats(-25, 35), st.integers(0, 99), st.sampled_from([jnp.float8_e4m3fn, jnp.float8_e5m2])
)
def test_quantizing_keeps_half_a_step_of_accuracy_at_any_magnitude(exponent, seed, dtype):
    x = (10**exponent * np.random.default_rng(seed).normal(size=64)).astype(np.float32)
    q, unit = fp8.quantize(x, dtype, fp8.amax(x))
    info, unit = jnp.finfo(dtype), float(unit)
    bound = 0.51 * (float(info.eps) * np.abs(x) + float(info.smallest_subnormal) * unit)
    assert (np.abs(np.asarray(q, float) * unit - x) <= bound).all()


def test_large_values_saturate_but_an_inf_stays_visible_and_harms_no_other():
    def values(x, value_range):
        q, unit = fp8.quantize(jnp.array(x), jnp.float8_e4m3fn, value_range)
        return np.asarray(q, float) * float(unit)

    np.testing.assert_array_equal(values([470.0, -1e9, 0.0], 0), [448, -448, 0])
    x = [np.inf, 2.0, 0.5]
    np.testing.assert_allclose(values(x, fp8.amax(jnp.array(x))), [np.nan, 2, 0.5], rtol=1e-6)


def test_the_gradient_of_the_ranges_is_each_tensors_amax_over_a_loop():
    xs = jnp.stack([X, 3 * X, 2 * X])

    def loss(ranges):
        model = precision.autocast(lambda w: lax.map(lambda x: x @ w, xs), "fp8", fp8_ranges=ranges)
        return 0.25 * model(W).sum()

    expected = [[3 * np.abs(X).max(), np.abs(W).max(), 0.25], [0, 0, 0]]
    np.testing.assert_allclose(jax.grad(loss)(jnp.zeros((2, 3))), expected, rtol=1e-6)


def test_stored_ranges_are_used_and_matmuls_past_the_capacity_scale_themselves():
    first, second = precision.autocast(
        lambda w: (X @ w, X @ w), "fp8", fp8_ranges=jnp.full((1, 3), 0.5)
    )(W)
    assert error(first, X.clip(-0.5, 0.5) @ W.clip(-0.5, 0.5)) < 0.06 > error(second, X @ W)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 8, 8, 2, 2, 2]),
        ({"margin": 1}, [2, 16, 16, 4, 4, 4]),
        ({"interval": 3}, [1, 1, 8, 8, 8, 8]),
    ],
)
def test_delayed_ranges(options, expected):
    scaling = precision.DelayedScaling(history=2, capacity=1, **options)
    state, ranges = scaling.init(), []
    for seen in (1, 8, 2, 0, 0, 0):  # A tensor of zeros leaves the range as it was.
        state = scaling.update(state, jnp.full((1, 3), seen, float))
        ranges.append(scaling.ranges(state)[0, 0])
    assert ranges == expected


@pytest.mark.parametrize(
    ("capability", "native"), [("8.0", False), ("8.9", True), ("10.0", True), ("", False)]
)
def test_which_devices_have_fp8(capability, native):
    assert precision.fp8_is_native(types.SimpleNamespace(compute_capability=capability)) is native
