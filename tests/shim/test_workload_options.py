"""Built-in workloads with options, and the references that name workloads."""

import json
import math
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim import spec, workloads
from algoperf_shim.errors import ShimError
from algoperf_shim.workloads import (
    builtin,
    expanded,
    file_of,
    load_workload,
    name_of,
    reference_of,
    workload_name,
)
from algoperf_shim.workloads.built_in import parsed

NINE = workloads.GROUPS["official_nine"]
RESIZABLE = expanded(["official_small", "one_pass"])
KEY = jax.random.PRNGKey(0)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "width": st.sampled_from([32, 64, 96, 128]),
        "depth": st.integers(1, 4),
        "steps": st.sampled_from([1, 250, 400, 500, 900, 2500, 3200]),
        "batch_size": st.sampled_from([3, 8, 16, 32, 64]),
    },
)


def written(name, options):
    return ":".join([name, *(f"{option}={value}" for option, value in options.items())])


def sizes(workload):
    return workload.width, workload.model.depth, workload.step_hint, workload.chosen_batch_size


def test_every_name_gives_its_class_unchanged():
    for name in workloads.NAMES:
        workload = builtin(name)
        assert type(workload) is workloads.builtin_class(name)
        assert name_of(workload) == reference_of(workload) == workload_name(name) == name


@given(st.sampled_from(RESIZABLE), OPTIONS)
def test_the_shell_and_python_give_the_same_workload(name, options):
    reference = written(name, options)
    assert parsed(reference) == (name, options)
    workload = builtin(name, **{option: np.int64(value) for option, value in options.items()})
    for text in (reference, reference_of(workload)):
        own_name, loaded = load_workload(text)
        assert own_name == workload_name(text) == name_of(workload)
        assert re.fullmatch(r"\w+", own_name) and file_of(text) is None
        assert sizes(loaded) == sizes(workload) and loaded.family == workload.family
    found = dict(zip(("width", "depth", "steps", "batch_size"), sizes(workload), strict=True))
    assert options.items() <= found.items()


@given(st.sampled_from(["small_lm", "dictionary_lm_64_batch8"]), OPTIONS, OPTIONS)
def test_two_workloads_share_a_name_only_if_they_are_the_same(name, first, second):
    one, other = builtin(name, **first), builtin(name, **second)
    assert (name_of(one) == name_of(other)) == (sizes(one) == sizes(other))


@given(st.lists(st.sampled_from(["width", "depth", "=", ":", "32", "-", "1.5", " ", "²"])))
def test_any_text_after_the_name_is_read_or_refused_with_a_message(parts):
    reference = "small_vit:" + "".join(parts)
    try:
        name = workload_name(reference)
    except ShimError as error:
        assert "small_vit" in str(error)
    else:
        assert re.fullmatch(r"small_vit(_width\d+)?(_depth\d+)?", name)


def test_a_path_may_hold_colons_and_digits():
    assert parsed(r"small_lm:text=C:\a:b.py:depth=3")[1] == {"text": r"C:\a:b.py", "depth": 3}
    assert parsed("small_lm:text=2024")[1] == {"text": "2024"}


@pytest.mark.parametrize("name", RESIZABLE)
def test_the_defaults_give_the_unchanged_workload(name):
    width, depth, steps, batch_size = sizes(builtin(name))
    workload = builtin(name, width=width, depth=depth, steps=steps, batch_size=batch_size)
    assert reference_of(workload) == name_of(workload) == name


@pytest.mark.parametrize("name", RESIZABLE)
def test_a_changed_workload_has_no_target_and_keeps_its_family(name):
    unchanged = builtin(name)
    workload = builtin(name, width=160, batch_size=2 * unchanged.chosen_batch_size)
    assert workload.family == unchanged.family and workload.width == 160
    assert workload.max_global_steps == workload.step_hint == unchanged.step_hint // 2
    assert not workload.baseline and math.isinf(workload.validation_target_value)
    for value in (-1e30, 1e30):
        result = {f"validation/{workload.target_metric_name}": value}
        assert not workload.has_reached_validation_target(result)


@pytest.mark.parametrize(
    ("reference", "name", "family"),
    [
        ("small_lm:depth=4:width=128", "small_lm_width128_depth4", "small_lm_depth4"),
        ("small_lm:batch_size=32:steps=250", "small_lm_batch32", "small_lm"),
        ("small_lm:batch_size=32:steps=500", "small_lm_steps500_batch32", "small_lm_examples16000"),
        ("small_lm_256", "small_lm_256", "small_lm"),
        ("small_lm_128:width=64", "small_lm", "small_lm"),
        ("dictionary_lm_32_batch8:width=96", "dictionary_lm_96_batch8", "dictionary_lm"),
        ("dictionary_lm_32_batch8:batch_size=64", "dictionary_lm_32_batch64", "dictionary_lm"),
    ],
)
def test_names_and_families(reference, name, family):
    found, workload = load_workload(reference)
    assert (found, workload.family) == (name, family)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("small_lm:width=100", "multiple of 32. Give 128"),
        ("small_lm:widht=64", "Did you mean width"),
        ("small_lm:depth=0", "whole number above 0"),
        ("small_lm:steps=1e3", "whole number above 0"),
        ("small_lm:128", "OPTION=VALUE"),
        ("small_lm:depth=2:depth=3", "depth twice"),
        ("small_lm:text=absent.txt", "no file or folder 'absent.txt'"),
        ("small_vit:text=.", "Only small_lm"),
        ("small_fastmri:depth=5", "at most 4"),
        ("small_ml:width=32", "Did you mean small_lm"),
        ("digits:width=32", "takes no options"),
        ("depth=4", "after colons"),
        ("one_pass", "is a group"),
        ("dictionary_lm_32_batch64:steps=20000", "one pass .* 16,900 steps"),
    ],
)
def test_a_bad_reference_names_the_cause_and_the_fix(reference, message):
    with pytest.raises(ShimError, match=message):
        workload_name(reference)


@pytest.mark.parametrize("depth", [True, 2.5, "3", None])
def test_python_takes_only_whole_numbers(depth):
    with pytest.raises(ShimError, match="whole number above 0"):
        builtin("small_lm", depth=depth)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("name", NINE)
@pytest.mark.usefixtures("other_peoples_code")
def test_width_and_depth_each_add_parameters_and_keep_the_outputs_shape(name):
    def measured(**options):
        workload = builtin(name, **options)
        params, state = jax.eval_shape(workload.init_model_fn, KEY)
        batch, mode = workload.example_batch(2), spec.ForwardPassMode.TRAIN
        outputs, _ = jax.eval_shape(
            lambda p, s: workload.model_fn(p, batch, s, mode, KEY, True), params, state
        )
        (head,) = [params[key] for key in params if workload.is_output_params(key)] or [{}]
        shapes = [x.shape for x in jax.tree.leaves((outputs, head.get("bias")))]
        return sum(x.size for x in jax.tree.leaves(params)), shapes

    narrowest = workloads.builtin_class(name).width_multiple
    count, shapes = measured(width=narrowest, depth=1)
    for options in ({"width": 3 * narrowest, "depth": 1}, {"width": narrowest, "depth": 4}):
        larger_count, larger_shapes = measured(**options)
        assert larger_count > count and larger_shapes == shapes


@pytest.mark.slow
@pytest.mark.once
def test_a_run_stops_at_its_steps(shim, tmp_path, data_dir):
    reference = "small_lm:width=32:depth=1:steps=4:batch_size=8"
    shim("run", f"--workload={reference}", f"--data_dir={data_dir}")
    folder = tmp_path / "experiments/nadamw/small_lm_width32_depth1_steps4_batch8_jax/trial_1"
    assert json.loads((folder / "outcome.json").read_text())["steps"] == 4
    assert json.loads((folder / "flags_0.json").read_text())["batch_size"] == 8


def test_a_groups_options_go_to_each_of_its_workloads():
    assert len(NINE) == 9
    assert expanded(["official_nine:steps=9"]) == [f"{name}:steps=9" for name in NINE]


SEVERAL = {
    "objects": """
import flax.linen as nn, numpy as np, optax
from algoperf_shim.workloads import builtin, make_workload
first = make_workload(nn.Dense(1), optax.l2_loss, (np.ones((9, 1)), np.ones((9, 1))), steps=5)
second = builtin("small_lm", steps=7)
alias = first
""",
    "classes": """
from algoperf_shim.workloads.digits import Workload
class first(Workload): step_hint = 5
class second(Workload): step_hint = 7
""",
}


@pytest.mark.parametrize("kind", SEVERAL)
def test_a_file_with_several_workloads_stands_for_all_of_them(kind, tmp_path):
    (path := tmp_path / f"{kind}.py").write_text(SEVERAL[kind])
    references = expanded([str(path)])
    assert references == expanded(references) == [f"{path}:first", f"{path}:second"]
    assert {file_of(reference) for reference in references} == {path}
    loaded = {name: workload.step_hint for name, workload in map(load_workload, references)}
    assert loaded == {f"{kind}_first": 5, f"{kind}_second": 7}
    with pytest.raises(ShimError, match=r"defines first, second\. Choose one"):
        load_workload(str(path))


def test_a_file_with_one_workload_keeps_its_stem(tmp_path):
    (path := tmp_path / "one.py").write_text(SEVERAL["objects"].replace("second =", "#"))
    assert expanded([str(path)]) == [str(path)] and load_workload(str(path))[0] == "one"


def test_list_shows_the_options_and_the_groups(shim):
    printed = shim("list")
    assert re.search(r"small_lm\W+64\W+2\W+500\W+16\W+PATH", printed)
    assert "one_pass" in printed and "official_nine" in printed
