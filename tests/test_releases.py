"""One version names the package, its citation, and all that a run stores."""

import json
import re
import zipfile

import yaml

import algoperf_shim
import submissions

from .support import ROOT, Run

VERSION = submissions.__version__


def test_the_command_the_citation_and_the_changelog_give_the_version(shim):
    assert shim("--version").split() == ["algoperf-shim", VERSION]
    assert algoperf_shim.__version__ == VERSION
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == VERSION
    assert re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == VERSION


def test_the_state_that_the_official_runner_saves_has_the_version():
    assert Run("nadamw").step().prepare_for_eval().state["release"].tobytes().decode() == VERSION


def test_a_checkpoint_and_a_log_have_the_version(shim, tmp_path):
    shim("run", "--max_global_steps=2")
    (trial,) = tmp_path.glob("experiments/*/*/trial_1")
    with zipfile.ZipFile(trial / "checkpoint_2.zip") as checkpoint:
        assert json.loads(checkpoint.read("manifest.json"))["release"] == VERSION
    meta_data = json.loads((trial / "meta_data_0.json").read_text())
    assert meta_data["algoperf_submissions_version"] == VERSION
