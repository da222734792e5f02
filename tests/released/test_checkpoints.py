"""Main opens each release's checkpoints and logs, and goes on as that release went on."""

import json
import shutil
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import serialization

from algoperf_shim.runner.store import checkpoint
from algoperf_shim.workloads import load_workload

from ..full_rank import FullRank, make_batch
from ..support import Run, assert_close, read_csv
from .record import CASES, END, ODD_MODEL, STOP, WORKLOAD

# Another machine or version of JAX flips roundings to a narrow type.
TOLERANCE = {"muon": 5e-4, "fp16": 5e-4, "fp8": 5e-3}


def marks_of(path):
    """The quick tests take each kind of state once, and sprint's defaults from both releases."""
    is_twin = path.parent.name == "1cd11bc" and path.stem not in ("sprint_defaults", "repeats")
    if is_twin or path.stem in ("sprint_factors", "sprint_rate"):
        return [pytest.mark.slow, pytest.mark.once]
    return [pytest.mark.devices] * path.stem.startswith("split")


pytestmark = pytest.mark.parametrize(
    "archive",
    [pytest.param(p, marks=marks_of(p)) for p in sorted(Path(__file__).parent.glob("*/*.zip"))],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)


@pytest.fixture
def trial(archive, tmp_path):
    with zipfile.ZipFile(archive) as zf:
        zf.extractall(tmp_path)
    for path in (WORKLOAD, ODD_MODEL):
        shutil.copy(path, tmp_path)
    (folder,) = tmp_path.glob("experiments/*/*/trial_1")
    return folder


def tolerance_of(archive):
    # The first release lost the small updates of a bfloat16 bias, which now add up.
    is_mended = (archive.parent.name, archive.stem) == ("eb38a5b", "odd_model")
    return 5e-4 if is_mended else TOLERANCE.get(archive.stem, 1e-5)


def assert_goes_on_as_released(leaves, trial, archive):
    """A basis and the moments in it are defined only up to signs, so the weights show those."""
    for path, leaf in checkpoint.load(trial.parents[3] / "expected.zip").leaves.items():
        if {"optimizer", "record", "version"}.isdisjoint(
            path
        ):  # The last two are the format's own.
            tolerance = 2e-5 if archive.stem == "odd_model" else tolerance_of(archive)
            tolerance = tolerance_of(archive) if "bias" in path else tolerance
            found, wanted = (np.asarray(x).astype("f") for x in (leaves[path], leaf))
            assert leaves[path].dtype == leaf.dtype
            assert_close({path: found}, {path: wanted}, atol=tolerance, rtol=tolerance)


def released_steps(trial, archive):
    """Returns the release's loss and applied rate at each step after the resume.

    The second release logged sprint's rate without its factor, which follows from other columns.
    """
    rows = [row for row in read_csv(trial.parents[3] / "expected.csv") if row["grad_norm"]]
    loss, norm, rate = (
        np.array([float(row[key]) for row in rows])
        for key in ("loss", "grad_norm", "learning_rate")
    )
    name, keys, _ = CASES[archive.stem]
    if (archive.parent.name, name) == ("1cd11bc", "sprint") and "learning_rate" not in keys:
        weights = 0.97 ** -np.arange(END)
        rate *= np.clip(np.cbrt(np.cumsum(weights * loss) / np.cumsum(weights * norm)), 0.2, 2)
    return np.stack([loss, rate], 1)[STOP:]


@pytest.mark.slow
def test_the_shim_resumes_it_and_keeps_its_logs(archive, trial, shim):
    before = read_csv(trial / "measurements.csv")[:-1]  # The last row is the run's end.
    workload = trial.parent.name.replace("_jax", ".py")
    flags = [f"--submission_path={CASES[archive.stem][0]}", f"--workload={workload}"]
    # A stop between two evaluations would change the batch-norm statistics of an average.
    for steps in (END - 6, END) if archive.stem == "odd_model" else (END,):
        shim("run", *flags, "--resume_last_run", f"--max_global_steps={steps}")
    leaves = checkpoint.load(trial / f"checkpoint_{END}.zip").leaves
    assert_goes_on_as_released(leaves, trial, archive)

    rows, expected = map(read_csv, (trial / "measurements.csv", trial.parents[3] / "expected.csv"))
    assert [{key: row[key] for key in before[0]} for row in rows[: len(before)]] == before
    steps = [[float(r["loss"]), float(r["learning_rate"])] for r in rows if r["grad_norm"]][STOP:]
    np.testing.assert_allclose(steps, released_steps(trial, archive), rtol=tolerance_of(archive))
    found, wanted = ([r["validation/loss"] for r in table][-2] for table in (rows, expected))
    assert float(found) == pytest.approx(float(wanted), rel=tolerance_of(archive))


@pytest.mark.slow
@pytest.mark.once
def test_the_official_runners_form_resumes(archive, trial, monkeypatch):
    keys = json.loads((trial / "hparams.json").read_text())
    if (archive.parent.name, archive.stem) == ("eb38a5b", "ademamix"):
        # The other keys had that release's defaults, which have changed since.
        keys = {"dropout_rate": keys["dropout_rate"]}
    monkeypatch.chdir(trial.parents[3])
    workload = load_workload("odd_model.py")[1] if archive.stem == "odd_model" else FullRank()
    repeats = STOP // 2 * (archive.stem == "repeats")  # They read nothing from the loader.
    run = Run(CASES[archive.stem][0], keys, workload, lambda step: make_batch(step - repeats))
    run.log._csv_path = str(trial / "measurements.csv")  # As the official logger has it.
    names = ("optimizer_state", "params", "model_state")
    fresh = dict(zip(names, run.snapshot(), strict=True))
    trees = serialization.from_bytes(fresh, (trial.parents[3] / "official.msgpack").read_bytes())
    trees = jax.tree.map(lambda leaf: np.stack([leaf] * jax.device_count()), trees)
    run.state, run.params, run.model_state = (trees[name] for name in names)
    run.global_step = STOP
    final = dict(zip(names, run.train(END - STOP).prepare_for_eval().snapshot(), strict=True))
    assert_goes_on_as_released(checkpoint.leaves_by_path(final), trial, archive)
    steps = [[row["loss"], row["learning_rate"]] for row in run.log.rows.values()]
    np.testing.assert_allclose(steps, released_steps(trial, archive), rtol=tolerance_of(archive))


def test_its_logs_are_scored(archive, trial, shim):
    for path in trial.glob("meta_data_*.json"):  # A target that the first evaluation meets.
        facts = json.loads(path.read_text()) | {"workload.validation_target_value": 100}
        path.write_text(json.dumps(facts))
    study = Path("logs", "released", "study_0")
    study.mkdir(parents=True)
    workload = trial.parent.rename(study / trial.parent.name).name.removesuffix("_jax")
    shim("score", "logs", "--by=steps", "--output_dir=scores")
    (row,) = read_csv("scores/steps_to_targets.csv")
    assert float(row[workload]) == 1
