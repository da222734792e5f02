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
from submissions.core.workload import leaves_by_path

from ..full_rank import FullRank, make_batch
from ..support import Run, assert_close, read_csv
from .record import CASES, END, ODD_MODEL, STOP, WORKLOAD

# Another machine or version of JAX flips roundings to a narrow type.
TOLERANCE = {"muon": 5e-4, "fp16": 5e-4, "fp8": 5e-3}


RELEASES = {"eb38a5b": "0.1", "1cd11bc": "0.2", "0401450": "0.3"}


def marks_of(path):
    return [pytest.mark.devices] * (path.stem == "split_state")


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
        # The record and the version belong to the format.
        if {"optimizer", "record", "version"}.isdisjoint(path):
            tolerance = 2e-5 if archive.stem == "odd_model" else tolerance_of(archive)
            tolerance = tolerance_of(archive) if "bias" in path else tolerance
            found, wanted = (np.asarray(x).astype("f") for x in (leaves[path], leaf))
            assert leaves[path].dtype == leaf.dtype
            assert_close({path: found}, {path: wanted}, atol=tolerance, rtol=tolerance)


def steps_after_the_stop(rows):
    """Returns the loss and the learning rate of each."""
    steps = [[float(row["loss"]), float(row["learning_rate"])] for row in rows if row["grad_norm"]]
    return np.array(steps[STOP - END :])


def is_sprint(archive):
    return CASES[archive.stem][0] == "sprint"


def assert_goes_on(leaves, rows, trial, archive, messages):
    """An earlier sprint goes on under today's rules, and all else as its release went on."""
    found = steps_after_the_stop(rows)
    released = steps_after_the_stop(read_csv(trial.parents[3] / "expected.csv"))
    if not is_sprint(archive):
        assert_goes_on_as_released(leaves, trial, archive)
        np.testing.assert_allclose(found, released, rtol=tolerance_of(archive))
        return
    (message,) = (text for text in messages if "began" in text)
    assert (
        "today's rules" in message
        and RELEASES[archive.parent.name] in message.split("It goes on")[0]
    )
    assert found[0, 0] == pytest.approx(released[0, 0], rel=1e-5)
    np.testing.assert_allclose(found[:, 0], released[:, 0], rtol=0.1)
    start, end = stopped(archive, trial), checkpoint.load(trial.parents[3] / "expected.zip").leaves
    for path in (path for path in start if path[0] == "params" and path[-1] == "kernel"):
        ours, theirs = (np.linalg.norm(x[path] - start[path]) for x in (leaves, end))
        assert 1 / 3 < ours / theirs < 2, path


def stopped(archive, trial):
    """Returns the leaves of the checkpoint that the release left, which a resume may remove."""
    with zipfile.ZipFile(archive) as zf:
        name = next(x for x in zf.namelist() if x.endswith(f"checkpoint_{STOP}.zip"))
        return checkpoint.load(Path(zf.extract(name, trial.parents[3] / "stopped"))).leaves


@pytest.mark.slow
def test_the_shim_resumes_it_and_keeps_its_logs(archive, trial, shim, caplog):
    before = read_csv(trial / "measurements.csv")[:-1]  # The last row is the run's end.
    workload = trial.parent.name.replace("_jax", ".py")
    flags = [f"--submission_path={CASES[archive.stem][0]}", f"--workload={workload}"]
    # A stop between two evaluations would change the batch-norm statistics of an average.
    for steps in (END - 6, END) if archive.stem == "odd_model" else (END,):
        shim("run", *flags, "--resume_last_run", f"--max_global_steps={steps}")
    leaves = checkpoint.load(trial / f"checkpoint_{END}.zip").leaves

    rows, expected = map(read_csv, (trial / "measurements.csv", trial.parents[3] / "expected.csv"))
    assert [{key: row[key] for key in before[0]} for row in rows[: len(before)]] == before
    assert_goes_on(leaves, rows, trial, archive, caplog.messages)
    found, wanted = ([r["validation/loss"] for r in table][-2] for table in (rows, expected))
    tolerance = 0.1 if is_sprint(archive) else tolerance_of(archive)  # As for each step's loss.
    assert float(found) == pytest.approx(float(wanted), rel=tolerance)
    if is_sprint(archive):
        at_the_stop = [row["validation/loss"] for row in before if row["validation/loss"]][-1]
        assert float(found) < float(at_the_stop)


NAMES = ("optimizer_state", "params", "model_state")


def restored_as_officially(archive, trial):
    keys = json.loads((trial / "hparams.json").read_text())
    if (archive.parent.name, archive.stem) == ("eb38a5b", "ademamix"):
        # The other keys had that release's defaults, which have changed since.
        keys = {"dropout_rate": keys["dropout_rate"]}
    workload = load_workload("odd_model.py")[1] if archive.stem == "odd_model" else FullRank()
    echoed = STOP // 2 * (archive.stem == "repeats")  # They read nothing from the loader.
    run = Run(CASES[archive.stem][0], keys, workload, lambda step: make_batch(step - echoed))
    fresh = dict(zip(NAMES, run.snapshot(), strict=True))
    trees = serialization.from_bytes(fresh, (trial.parents[3] / "official.msgpack").read_bytes())
    trees = jax.tree.map(lambda leaf: np.stack([leaf] * jax.device_count()), trees)
    run.state, run.params, run.model_state = (trees[name] for name in NAMES)
    run.global_step = STOP
    return run


@pytest.mark.slow
@pytest.mark.once
def test_the_official_runners_form_resumes(archive, trial, monkeypatch, caplog):
    monkeypatch.chdir(trial.parents[3])
    run = restored_as_officially(archive, trial)
    if is_sprint(archive):
        assert_opens_whole(run.taken_in().state, stopped(archive, trial))
    final = dict(zip(NAMES, run.train(END - STOP).prepare_for_eval().snapshot(), strict=True))
    leaves, rows = leaves_by_path(final), run.log.rows.values()
    assert_goes_on(leaves, rows, trial, archive, caplog.messages)


def assert_opens_whole(state, stored):
    """The moments and the factors may change their unit, but only all together."""

    def ending_in(*names):
        (found,) = (np.asarray(x) for path, x in stored.items() if path[-len(names) :] == names)
        return found

    def assert_same(found, wanted):
        count = min(len(found), len(wanted))  # Devices that share blocks add empty ones.
        assert_close(np.asarray(found)[:count], wanted[:count], atol=1e-5 * np.abs(wanted).max())

    assert state["step"] == STOP
    for path, leaf in leaves_by_path(state["average"]).items():
        assert_same(leaf, ending_in("average", *path))
    blocks, rest = state["optimizer"]["direction"]
    unit = round(np.abs(blocks.moments.mu).max() / np.abs(ending_in("moments", "mu")).max())
    assert_same(blocks.moments.mu, unit * ending_in("moments", "mu"))
    assert_same(blocks.moments.nu, unit**2 * ending_in("moments", "nu"))
    for side in ("left", "right"):
        basis, factor = ending_in("bases", side), ending_in("factors", side)
        if ("optimizer_state", "version") not in stored:  # Format 1 did not rotate its factors.
            factor = basis.swapaxes(1, 2) @ factor @ basis
        assert_same(getattr(blocks.bases, side), basis)
        assert_same(getattr(blocks.factors, side), unit**2 * factor)
    for name, power in (("mu", 1), ("nu", 2)):
        wanted = [x for path, x in stored.items() if "rest" in path and name in path]
        for found, leaf in zip(jax.tree.leaves(getattr(rest, name)), wanted, strict=True):
            assert_same(found, unit**power * np.asarray(leaf))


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
