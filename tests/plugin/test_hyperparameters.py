import collections
import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_collections import ConfigDict

from submissions.core import AdamSettings, HyperparameterError, MomentumSettings
from submissions.core.hyperparameters import fields_of, read_settings
from submissions.shampoo import ShampooSettings


def read(source=None, **keys):
    return read_settings(AdamSettings, source or keys)


@pytest.mark.parametrize(
    "container", [dict, ConfigDict, lambda d: collections.namedtuple("H", d)(**d)]
)
def test_every_container_reads_alike(container):
    given_keys = {"learning_rate": np.float64(0.5), "warmup_steps": 10.0, "grad_clip": None}
    settings = read(container(given_keys))
    assert settings == AdamSettings(learning_rate=0.5, warmup_steps=10)
    assert type(settings.warmup_steps) is int


@pytest.mark.parametrize(
    ("key", "field", "value"),
    [
        ("beta1", "beta1", 0.25),
        ("one_minus_beta1", "beta1", 0.75),
        ("one_minus_beta_1", "beta1", 0.75),
        ("one_minus_beta2", "beta2", 0.75),
        ("warmup_steps_fraction", "warmup_factor", 0.25),
    ],
)
def test_spellings(key, field, value):
    assert read({key: 0.25}) == dataclasses.replace(AdamSettings(), **{field: value})


def test_oddities_of_published_files_are_accepted(caplog):
    settings = read(beta2=0, one_minus_beta1=1, learning_rate=5, aux_dropout_rate=0.1)
    assert (settings.beta1, settings.beta2, settings.learning_rate) == (0, 0, 5)
    assert "aux_dropout_rate" in caplog.text
    assert read_settings(MomentumSettings, {"beta2": 0.99}) == MomentumSettings()
    assert read(beta1=0.9, one_minus_beta1=0.1).beta1 == 0.9


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"learnig_rate": 1}, "nearest known key is 'learning_rate'"),
        ({"lr": 1}, "nearest known key is 'learning_rate'"),
        ({"one_minus_beta": 0.1}, "nearest known key is 'one_minus_beta"),
        ({"beta1": 0.9, "one_minus_beta1": 0.2}, "'beta1' and 'one_minus_beta1' contradict"),
        ({"warmup_steps": 5, "warmup_steps_fraction": 0.1}, "both set the warm-up"),
        ({"grad_clip": 0}, "above 0, or null"),
        ({"one_minus_beta2": 0}, "makes beta2 1.*below 1"),
        ({"beta2": 1 - 1e-9}, "below 1"),
        ({"beta2": 0.99999999}, "float32 can't hold it, and rounds it to 1.* is 0.99999994"),
        ({"epsilon": 1e-40}, "float32 can't hold it, and rounds it to 0"),
        ({"learning_rate": 1e39}, r"float32 can't hold it. Use a size of at most 3.4e\+38"),
        ({"learning_rate": -1}, "at least 0"),
        ({"learning_rate": math.nan}, "must be a number"),
        ({"learning_rate": "0.1"}, "without quotes"),
        ({"learning_rate": True}, "must be a number"),
        ({"warmup_steps": 0.1}, "whole number"),
        ({"schedule": "cos"}, "cosine, linear, quadratic, constant, wsd"),
        ({"dropout_rate": 1}, "below 1"),
    ],
)
def test_refusals_say_why(keys, message):
    with pytest.raises(HyperparameterError, match=message):
        read(keys)


@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
def test_shampoos_constant_learning_rate_contradicts_another_schedule(schedule):
    keys = {"use_cosine_decay": False}
    assert read_settings(ShampooSettings, keys).schedule == "constant"
    assert read_settings(ShampooSettings, {**keys, "schedule": "constant"}).schedule == "constant"
    with pytest.raises(HyperparameterError, match="contradict each other"):
        read_settings(ShampooSettings, {**keys, "schedule": schedule})


anything = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=3,
)


@pytest.mark.parametrize("key", [*fields_of(AdamSettings), "one_minus_beta1"])
@given(value=anything)
def test_any_value_is_refused_by_name_or_read_for_good(key, value):
    try:
        settings = read({key: value})
    except HyperparameterError as error:
        assert key in str(error)
    else:
        assert hash(read(settings)) == hash(settings)
