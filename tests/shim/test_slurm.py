"""A study through submitit, against stand-ins for Slurm's commands that run jobs here."""

import os
from pathlib import Path

import pytest
import submitit  # noqa: F401  It resets logging, which inside a test would close pytest's streams.

from algoperf_shim.runner import launchers

from .test_study import FICKLE, STUDY, endings

COMMANDS = {
    "sbatch": """
        if grep -q partition=nowhere "$1"; then echo "invalid partition" >&2; exit 1; fi
        cat "$1" >> submitted
        touch queue/$$
        (SLURM_JOB_ID=$$ bash "$1"; rm queue/$$) > job.log 2>&1 &
        echo "Submitted batch job $$"
    """,
    "srun": """
        while [ "$2" != -u ]; do shift; done
        exec "$@"
    """,
    "squeue": "ls queue",
    "sacct": "",
}


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    (tmp_path / "queue").mkdir()
    (tmp_path / "bin").mkdir()
    for name, body in COMMANDS.items():
        (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{body}")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setattr(launchers, "_SQUEUE_SECONDS", 0.1)
    monkeypatch.setattr(launchers, "_RESULT_SECONDS", 1)
    return (*STUDY, "--launcher=slurm", "--num_studies=1", "--max_global_steps=3")


@pytest.mark.slow
@pytest.mark.once
def test_a_job_that_dies_is_recorded_and_its_other_trials_are_submitted_again(shim, slurm):
    Path("fickle.py").write_text(FICKLE)
    Path("fickle.json").write_text('[{"fate": "die"}, {"fate": "live"}]')
    printed = shim(
        *slurm, "--submissions=fickle.py", "--tuning_ruleset=external", "--sbatch=gpus=1"
    )
    assert "died" in printed
    assert endings("fickle/study_0/digits_jax/*") == ["crashed", "step limit"]
    assert Path("submitted").read_text().count("#SBATCH --gpus=1") == 2


def test_a_refused_job_names_the_flag(shim, slurm):
    printed = shim(*slurm, "--submissions=nadamw", "--sbatch=partition=nowhere", status=2)
    assert "check --sbatch" in printed and "invalid partition" in printed
