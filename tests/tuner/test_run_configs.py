"""Each submission of a study has settings and a batch size of its own."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim.errors import ShimError
from algoperf_shim.runner.launch import launchers
from algoperf_shim.runner.plan.settings_files import read_settings_file

from ..support import ROOT

STUDY = ("study", f"--workloads={ROOT / 'tests' / 'line.py'}", "--num_studies=1")
SETTINGS = {
    "submission_path": "lion",
    "tuning_seed": 0,
    "hparams": {"learning_rate": 0.5, "beta1": 0.5},
    "workloads": {"line": {"hparams": {"one_minus_beta1": 0.2}, "batch_size": 8}},
}


def test_each_label_has_its_own_hyperparameters_and_size_and_reads_as_many_examples(
    shim, monkeypatch
):
    planned = []
    monkeypatch.setattr(launchers, "run_tasks", lambda tasks, *_: planned.extend(tasks) or [])
    Path("mine.json").write_text(json.dumps(SETTINGS), "utf-16")
    flags = "--submissions=a=adamw,b=adamw,mine.json --hparam=beta1=0.1 --hparam=b:beta1=0.2"
    printed = shim(*STUDY, *flags.split(), "--batch_size=b:32", "--hparam=mine:weight_decay=1")
    a, b, mine = (vars(task.status().pending.options) for task in planned)
    assert (a["hparams"], b["hparams"]) == ({"beta1": 0.1}, {"beta1": 0.2})
    wanted = {"learning_rate": 0.5, "beta1": 0.1, "weight_decay": 1}
    assert {k: v for k, v in mine["hparams"].items() if v} == wanted
    keys = ("batch_size", "step_hint", "max_global_steps", "eval_period_steps")
    assert [[options.get(key) for key in keys] for options in (a, b, mine)] == [
        [16, None, 40, None],
        [32, 20, 20, 2],
        [8, 80, 80, 10],
    ]
    assert "mine was tuned on seed 0" in printed


@pytest.mark.parametrize(
    ("change", "flag", "message"),
    [
        ({}, "--hparam=mone:beta1=0.5", "Did you mean mine?"),
        ({}, "--batch_size=mine:1.5", "whole number"),
        ({"submission_path": None}, "--jobs=1", "not a settings file"),
        ({"hparam": {}}, "--jobs=1", "Did you mean hparams?"),
        ({"batch_size": "8"}, "--jobs=1", "got `str` - at `$.batch_size`"),
        ({"workloads": {"Line": {}}}, "--jobs=1", "a configuration for 'Line'"),
        ({}, "--tuning_ruleset=external", "already tuned runs one trial"),
        ({"hparams": {"beta2": 2}}, "--jobs=1", "'beta2' is 2"),
    ],
)
def test_bad_settings_are_refused_before_anything_runs(shim, change, flag, message):
    Path("mine.json").write_text(json.dumps(SETTINGS | change))
    assert message in shim(*STUDY, "--submissions=mine.json", flag, status=2)
    assert not Path("experiments").exists()


KEYS = st.sampled_from([*SETTINGS, "name", "batch_size", "tuning_search_space"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
)


@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_settings_file_is_read_or_refused(tmp_path, change):
    (path := tmp_path / "any.json").write_text(json.dumps(SETTINGS | change))
    try:
        settings_file = read_settings_file(str(path))
    except ShimError as error:
        assert str(path) in str(error)
    else:
        assert settings_file.hparams == (SETTINGS | change)["hparams"]
