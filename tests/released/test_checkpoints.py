"""Main opens each release's checkpoints and logs, and goes on as that release went on."""

import json
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import serialization

from algoperf_shim.runner import checkpoint

from ..full_rank import FullRank, make_batch
from ..support import Run, assert_close, read_csv
from .record import CASES, END, STOP, WORKLOAD

ARCHIVES = sorted(Path(__file__).parent.glob("*/*.zip"))
# Another machine or version of JAX flips roundings to a narrow type.
TOLERANCE = {"muon": 5e-4, "fp16": 5e-4, "fp8": 5e-3}

pytestmark = pytest.mark.parametrize(
    "archive",
    [
        pytest.param(path, marks=[pytest.mark.devices] * path.stem.startswith("split"))
        for path in ARCHIVES
    ],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)


@pytest.fixture
def trial(archive, tmp_path):
    with zipfile.ZipFile(archive) as zf:
        zf.extractall(tmp_path)
    (folder,) = tmp_path.glob("experiments/*/*/trial_1")
    return folder


def assert_goes_on_as_released(leaves, trial, archive):
    expected = checkpoint.load(trial.parents[3] / "expected.zip").leaves
    assert leaves.keys() == expected.keys()
    for path, leaf in expected.items():
        assert np.shape(leaves[path]) == leaf.shape and leaves[path].dtype == leaf.dtype
        # A basis and the moments in it are defined only up to signs; the weights show those.
        if "optimizer" not in path:
            tolerance = TOLERANCE.get(archive.stem, 1e-5)
            assert_close({path: leaves[path]}, {path: leaf}, atol=tolerance, rtol=tolerance)


def test_the_shim_resumes_it_and_keeps_its_logs(archive, trial, shim):
    name = CASES[archive.stem][0]
    before = read_csv(trial / "measurements.csv")[:-1]  # The last row is the run's end.
    flags = [f"--submission_path={name}", f"--workload={WORKLOAD}", f"--max_global_steps={END}"]
    shim("run", *flags, "--resume_last_run")
    leaves = checkpoint.load(trial / f"checkpoint_{END}.zip").leaves
    assert_goes_on_as_released(leaves, trial, archive)

    rows, expected = map(read_csv, (trial / "measurements.csv", trial.parents[3] / "expected.csv"))
    assert [{key: row[key] for key in before[0]} for row in rows[: len(before)]] == before
    for key in ("global_step", "loss", "learning_rate", "validation/loss"):
        found, wanted = ([float(row[key] or 0) for row in table] for table in (rows, expected))
        assert found == pytest.approx(wanted, rel=TOLERANCE.get(archive.stem, 1e-5))


@pytest.mark.slow
@pytest.mark.once
def test_the_official_runners_form_resumes(archive, trial):
    keys = json.loads((trial / "hparams.json").read_text())
    run = Run(CASES[archive.stem][0], keys, FullRank(), make_batch)
    names = ("optimizer_state", "params", "model_state")
    fresh = dict(zip(names, run.snapshot(), strict=True))
    trees = serialization.from_bytes(fresh, (trial.parents[3] / "official.msgpack").read_bytes())
    trees = jax.tree.map(lambda leaf: np.stack([leaf] * jax.device_count()), trees)
    run.state, run.params, run.model_state = (trees[name] for name in names)
    run.global_step = STOP
    final = dict(zip(names, run.train(END - STOP).prepare_for_eval().snapshot(), strict=True))
    assert_goes_on_as_released(checkpoint.leaves_by_path(final), trial, archive)


def test_its_logs_are_scored(archive, trial, shim):
    for path in trial.glob("meta_data_*.json"):  # A target that the first evaluation meets.
        facts = json.loads(path.read_text()) | {"workload.validation_target_value": 100}
        path.write_text(json.dumps(facts))
    study = Path("logs", "released", "study_0")
    study.mkdir(parents=True)
    trial.parent.rename(study / trial.parent.name)
    shim("score", "logs", "--by=steps", "--output_dir=scores")
    (row,) = read_csv("scores/steps_to_targets.csv")
    assert float(row["full_rank"]) == 1
