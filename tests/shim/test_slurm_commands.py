"""What is passed to Slurm's commands, for which shell scripts stand in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from algoperf_shim import api

from ..support import ROOT

pytest.importorskip("submitit")

STUDY = ("study", "--submissions=nadamw", f"--workloads={ROOT / 'tests/line.py'}")
# It accepts as many jobs as the file `ids` has lines.
SBATCH = """
[ -s ids ] || { echo 'invalid partition' >&2; exit 1; }
echo "Submitted batch job $(head -1 ids)"; sed -i 1d ids
"""


@pytest.fixture(autouse=True)
def commands(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    bodies = {"sbatch": SBATCH, "scancel": 'echo "$*" >> cancelled', "srun": "", "squeue": ""}
    for name, body in bodies.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("ids", [[], ["4711"]])
def test_scancel_gets_our_own_job_ids_or_is_not_called(ids):
    Path("ids").write_text("".join(f"{number}\n" for number in ids))
    Path("cancelled").touch()
    command = [sys.executable, "-m", "algoperf_shim", *STUDY, "--launcher=slurm", "--num_studies=2"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert "invalid partition" in ended.stderr
    calls = Path("cancelled").read_text().splitlines()
    assert {call.removeprefix("--quiet ") for call in calls} == set(ids)


@pytest.mark.parametrize(("home", "name"), [(".", "two\necho lines"), ("two\necho lines", "runs")])
def test_a_line_break_in_the_folders_path_is_refused(shim, monkeypatch, home, name):
    Path(home).mkdir(exist_ok=True)
    monkeypatch.chdir(home)
    printed = shim(*STUDY, "--launcher=slurm", f"--experiment_dir={name}", status=2)
    assert "line break" in printed and not Path(name).exists()


def test_launch_takes_the_launcher_and_the_jobs_by_position():
    assert api.Launch("slurm", 20) == api.Launch(launcher="slurm", jobs=20)
    with pytest.raises(api.ShimError, match="local, slurm"):
        api.Launch("pbs")
