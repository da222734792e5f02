"""The folders of every release's `study` and `tune` open, score and can gain a seed."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from algoperf_shim import api

from .record import STUDY, TUNE, WORKLOAD

ARCHIVES = sorted(Path(__file__).parent.glob("*.zip"))
pytestmark = [pytest.mark.slow, pytest.mark.once]


def unpack(archive):
    """Returns the content of every log, which must stay as it is."""
    with zipfile.ZipFile(archive) as files:
        files.extractall()
    shutil.copy(WORKLOAD, ".")
    return {path: path.read_bytes() for path in Path().rglob("*.csv")}


def seeds_by_label():
    rows = api.score("experiments/study", by="steps").rows
    return {(row["submission"], row["workload"]): row["seeds"] for row in rows if row["seeds"]}


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.stem)
def test_a_study_gains_a_seed_and_a_changed_algorithm_gets_a_label(shim, archive):
    logs = unpack(archive)
    assert seeds_by_label() == {("adamw", "full_rank"): 1, ("sprint", "full_rank"): 1}
    shim(*STUDY, "--num_studies=2", "--jobs=0")
    sprint = {("sprint", "full_rank"): 1, ("sprint_v2", "full_rank"): 2}  # Its rules have changed.
    assert seeds_by_label() == {("adamw", "full_rank"): 2, **sprint}
    assert {path: path.read_bytes() for path in logs} == logs
    assert "trial 1" not in shim(*STUDY, "--num_studies=2", "--jobs=0")


def test_the_results_on_a_workload_that_was_edited_since_gain_no_seed(shim):
    unpack(ARCHIVES[0])
    Path(WORKLOAD.name).write_text(WORKLOAD.read_text().replace("jnp.tanh", "nn.relu"))
    shim(*STUDY, "--submissions=adamw", "--num_studies=1", "--jobs=0")
    assert seeds_by_label() == {
        ("adamw", "full_rank"): 1,
        ("sprint", "full_rank"): 1,
        ("adamw_v2", "full_rank_FullRank"): 1,
    }


@pytest.mark.parametrize("commit", ["1cd11bc", "0401450"])
def test_a_search_gains_a_seed(shim, commit):
    logs = unpack(Path(__file__).with_name(f"{commit}.zip"))
    tuned = Path("experiments/tune/adamw/tuned.json")
    before = json.loads(tuned.read_text())["hparams"]
    shim(*TUNE, "--num_seeds=2", "--jobs=0")
    studies = [path.parts[-4] for path in sorted(tuned.parent.rglob("outcome.json"))]
    assert studies == ["study_0", "study_0", "study_1", "study_1"]
    assert json.loads(tuned.read_text())["hparams"] == before
    assert {path: path.read_bytes() for path in logs} == logs


def test_an_interrupted_trial_goes_on_in_its_folder(shim):
    unpack(Path(__file__).with_name("0401450.zip"))
    (outcome,) = Path("experiments/tune").rglob("trial_2/outcome.json")
    outcome.unlink()
    shim(*TUNE, "--jobs=0")
    assert outcome.exists() and (outcome.parent / "flags_1.json").exists()
    assert not list(Path().rglob(".set_aside"))
