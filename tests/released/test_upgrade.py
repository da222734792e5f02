"""A trial of the first release keeps its roles, and its half-precision state is widened."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from algoperf_shim.runner import checkpoint

from .record import END, ODD_MODEL, STOP, WORKLOAD


def test_it_goes_on_as_released_through_two_resumes(shim, tmp_path):
    with zipfile.ZipFile(Path(__file__).parent / "eb38a5b/upgraded/odd_model.zip") as archive:
        archive.extractall(tmp_path)
    for path in (WORKLOAD, ODD_MODEL):
        shutil.copy(path, tmp_path)
    flags = ["--submission_path=muon", "--workload=odd_model.py", "--resume_last_run"]
    for steps in (END - 6, END):
        shim("run", *flags, f"--max_global_steps={steps}")
    found = checkpoint.load(next(tmp_path.rglob(f"checkpoint_{END}.zip"))).leaves
    for path, leaf in checkpoint.load(tmp_path / "expected.zip").leaves.items():
        if path[0] == "params":  # The bias no longer loses its small updates, so it differs more.
            tolerance = 5e-4 if path[1] == "bias" else 2e-5
            np.testing.assert_allclose(found[path].astype("f"), leaf.astype("f"), atol=tolerance)
    state = {leaf.dtype.name for path, leaf in found.items() if path[0] == "optimizer_state"}
    assert state == {"float32", "int32"}


def test_a_released_sprint_goes_on_with_the_adaptive_rate(tmp_path, shim):
    with zipfile.ZipFile(Path(__file__).with_name("eb38a5b") / "sprint.zip") as zf:
        zf.extractall(tmp_path)
    (trial,) = tmp_path.glob("experiments/*/*/trial_1")
    # As a trial that had left the rate to its rule would have saved it.
    for path in (trial / "hparams.json", trial / "flags_0.json"):
        saved = json.loads(path.read_text())
        del saved.get("hparams", saved)["learning_rate"]
        path.write_text(json.dumps(saved))
    flags = ["--submission_path=sprint", f"--workload={WORKLOAD}", f"--max_global_steps={END}"]
    shim("run", *flags, "--resume_last_run")
    leaves = checkpoint.load(trial / f"checkpoint_{END}.zip").leaves
    assert leaves["optimizer_state", "step"] == END
    assert leaves["optimizer_state", "optimizer", "1"][0] == pytest.approx(1 - 0.97 ** (END - STOP))
