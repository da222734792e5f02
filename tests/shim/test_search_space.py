import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim.errors import ShimError
from algoperf_shim.runner.plan.search_space import load_configurations, overridden

SPACE = {
    "learning_rate": {"min": 1e-4, "max": 1e-1, "scaling": "log"},
    "beta1": {"min": 0.5, "max": 0.9, "scaling": "linear"},
    "schedule": {"feasible_points": ["cosine", "wsd"]},
    "warmup_steps": {"feasible_points": [10]},
}
TEXT = json.dumps(SPACE, indent=2)


@pytest.fixture
def load(tmp_path):
    def call(content, count=5, seed=0):
        content = content if isinstance(content, (str, bytes)) else json.dumps(content)
        path = tmp_path / "space.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_configurations(path, count, seed)

    return call


def test_samples_fill_each_range_evenly(load):
    configurations = load(SPACE, 300)
    decades = np.histogram([math.log10(p["learning_rate"]) for p in configurations], 3, (-4, -1))[0]
    quarters = np.histogram([p["beta1"] for p in configurations], 4, (0.5, 0.9))[0]
    assert abs(decades - 100).max() <= 3 and abs(quarters - 75).max() <= 3
    assert abs(sum(p["schedule"] == "wsd" for p in configurations) - 150) <= 3


def test_samples_depend_on_the_seed_alone(load):
    assert load(SPACE, 8)[:5] == load(SPACE) == load(dict(reversed(SPACE.items())))
    assert load(SPACE, seed=1) != load(SPACE)


def test_a_list_is_taken_in_order(load):
    configurations = [{"a": 1, "b": None}, {"b": 2, "a": "x"}]
    assert load(configurations, 1) == configurations[:1]
    assert load(configurations, 5) == configurations


def test_a_single_configuration_is_one_trial(load):
    configuration = {"learning_rate": 0.1, "loss_scale": {"initial_scale": 8, "growth_interval": 5}}
    assert load(configuration) == [configuration]


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("  ", "\xa0\xa0"),
        TEXT.replace('"log"', '"Log"').replace("linear", "LINEAR"),
        json.dumps({**SPACE, "warmup_steps": {"feasible_points": [10.0]}}),
        json.dumps({**SPACE, "warmup_steps": {"feasible_points": 10}}),
        json.dumps({**SPACE, "warmup_steps": 10}),
    ],
    ids=range(8),
)
def test_files_as_people_save_them(load, saved):
    assert load(saved) == load(SPACE)


def test_a_bare_string_is_not_split_into_letters(load, caplog):
    assert load({"schedule": {"feasible_points": "wsd"}}, 1) == [{"schedule": "wsd"}]
    assert "official runner" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ('{"a": 1,\n}', "line .*no comma before"),
        ('{"a": 1 // note\n}', "no comments"),
        ("{'a': 1}", "double quotes"),
        ('{"a": None}', "lower case"),
        ('{"a": 1, "a": 2}', "'a' appears twice"),
        ('{"a": NaN}', "not a finite number"),
        (b'{"a": "\xe9"}', "Save it as UTF-8"),
        pytest.param("[" * 100_000, "nest too deeply|Expecting value", id="deep"),
        pytest.param(" " * (2**20 + 1), "1 MiB", id="large"),
        (3, "list of configurations"),
        ([], "list is empty"),
        ([1], "configuration 1 must be an object"),
        ([{"a": 1}, {"b": 1}], "configuration 2 and configuration 1 differ in 'a', 'b'"),
        ([SPACE], "'learning_rate'.*remove the"),
        ({"learning-rate": 1}, "'learning-rate' can't name"),
        ({"a": {"feasible_point": [1]}}, "'a'.*Did you mean feasible_points"),
        ({"a": {"feasible_points": []}}, "'a'.*empty"),
        ({"a": {"feasible_points": [1], "min": 0}}, "'a'.*Keep one"),
        ({**SPACE, "a": [1, 2]}, "'a'.*bare list"),
        ({"a": {"min": 1, "max": 2}}, "'a': scaling missing"),
        ({"a": {"min": "1", "max": 2, "scaling": "log"}}, "'a'.*without quotes"),
        ({"a": {"min": 1, "max": 2, "scaling": "exp"}}, '\'a\'.*"log" or "linear"'),
        ({"a": {"min": 3, "max": 2, "scaling": "log"}}, "'a'.*Swap"),
        ({"a": {"min": 0, "max": 2, "scaling": "log"}}, "'a'.*above 0"),
    ],
)
def test_refusals_name_the_file_and_the_fix(load, content, message):
    with pytest.raises(ShimError, match=rf"space\.json.*({message})"):
        load(content)


@given(
    st.lists(st.floats(1e-300, 1e300), min_size=2, max_size=2).map(sorted),
    st.sampled_from(["log", "linear"]),
)
def test_samples_stay_in_range(load, ends, scaling):
    configurations = load({"a": {"min": ends[0], "max": ends[1], "scaling": scaling}})
    assert len(configurations) == 5 and all(ends[0] <= p["a"] <= ends[1] for p in configurations)


words = st.sampled_from(["min", "max", "scaling", "feasible_points", "log", "a", "_", ""])
documents = st.recursive(
    st.none() | st.integers() | st.floats() | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
)


@given(documents.map(json.dumps) | st.binary(max_size=20))
def test_any_file_gives_configurations_or_a_message(load, content):
    try:
        configurations = load(content)
    except ShimError as error:
        assert "space.json" in str(error)
    else:
        assert configurations and all(
            configuration.keys() == configurations[0].keys() for configuration in configurations
        )


def test_an_override_displaces_other_spellings():
    configuration = {"one_minus_beta1": 0.1, "warmup_factor": 0.1, "beta2": 0.9}
    overrides = {"beta1": 0.5, "warmup_steps": 3}
    assert overridden(configuration, overrides) == {"beta2": 0.9, **overrides}
