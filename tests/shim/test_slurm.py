"""Studies on a real Slurm."""

import signal
import subprocess
import sys
from pathlib import Path

import optax
import pytest
import submitit  # noqa: F401  It resets logging, which inside a test would close pytest's streams.

from algoperf_shim import api
from algoperf_shim.runner.launch import slurm as launcher

from ..line import Line
from ..support import ROOT, read_csv
from .cluster import ask, slurm, until  # noqa: F401
from .test_study import FICKLE, INTERRUPTIBLE, STUDY, endings

pytestmark = [pytest.mark.slow, pytest.mark.once, pytest.mark.usefixtures("slurm")]

# It waits at each step that has a file, until that file is gone.
GATED = """
import os, time
from submissions import nadamw
from submissions.nadamw import data_selection, get_batch_size
from submissions.nadamw import init_optimizer_state, prepare_for_eval

def update_params(global_step, **given):
    while os.path.exists(f"gate_{global_step}"):
        open(f"at_{global_step}", "w").close()
        time.sleep(0.1)
    return nadamw.update_params(global_step=global_step, **given)
"""
ON_LINE = (
    *("study", "--submissions=gated.py", f"--workloads={ROOT / 'tests/line.py'}"),
    "--num_studies=1",
)
QUICKLY = "from algoperf_shim.runner.launch import slurm; slurm._SQUEUE_SECONDS = 1\n"


def started(*flags):
    Path("gated.py").write_text(GATED)
    command = [sys.executable, "-c", QUICKLY + INTERRUPTIBLE, *ON_LINE, "--launcher=slurm", *flags]
    return subprocess.Popen(command)


def jobs(form="%i"):
    return ask("squeue", "--all", "-h", "-o", form)


def hashes(folder):
    log = read_csv(f"{folder}/gated/study_0/line_jax/trial_1/eval_measurements.csv")
    return [(row["global_step"], row["validation/hash"]) for row in log]


def test_a_preemption_and_a_time_limit_are_no_crash_and_change_nothing(shim):
    for step in (12, 27):
        Path(f"gate_{step}").touch()
    with started("--sbatch=partition=hidden", "--sbatch=t=1", "--sbatch=job-name=mine") as study:
        try:
            until(Path("at_12").exists)
            ((first,), own) = jobs(), jobs("%j,%l")
            assert own == ["mine,1:00"]
            subprocess.run(
                ["srun", "--partition=urgent", "-c", "2", "true"], check=True, timeout=90
            )
            Path("gate_12").unlink()
            until(Path("at_27").exists)
            (second,) = jobs()
            subprocess.run(["scontrol", "update", f"job={second}", "EndTime=now+1"], check=True)
            until(lambda: second not in jobs())
            Path("gate_27").unlink()
            assert study.wait(120) == 0
        finally:
            study.kill()
    trial = Path("experiments/study/gated/study_0/line_jax/trial_1")
    assert first and len(list(trial.glob("flags_*.json"))) == 3
    shim(*ON_LINE, "--jobs=0", "--experiment_dir=unbroken")
    assert hashes("experiments/study") == hashes("unbroken")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_job_outlives_the_command(shim, ending):
    with started("--sbatch=begin=now+600", "--num_studies=2") as study:
        until(lambda: len(jobs()) == 2 and not ask("sleep", "1"))
        study.send_signal(ending)
    until(lambda: not jobs(), 20)


def test_a_job_that_dies_is_recorded_and_its_other_trials_are_submitted_again(shim, monkeypatch):
    monkeypatch.setattr(launcher, "_SQUEUE_SECONDS", 0.5)
    monkeypatch.setattr(launcher, "_RESULT_SECONDS", 3)
    Path("fickle.py").write_text(FICKLE)
    Path("fickle.json").write_text('[{"fate": "die"}, {"fate": "live"}]')
    flags = "--launcher=slurm --num_studies=1 --max_global_steps=3 --tuning_ruleset=external"
    assert "died as FAILED" in shim(*STUDY, "--submissions=fickle.py", *flags.split(), status=1)
    assert endings("fickle/study_0/digits_jax/*") == ["crashed", "step limit"]


@pytest.mark.parametrize(
    ("option", "message"), [("partition=nowhere", "invalid partition"), ("mem=1\nls", "one line")]
)
def test_a_refused_job_names_the_flag(shim, option, message):
    printed = shim(
        *STUDY, "--submissions=nadamw", "--launcher=slurm", f"--sbatch={option}", status=2
    )
    assert "--sbatch" in printed and message in printed


def test_two_tasks_of_srun_train_as_one_job(shim):
    command = ["srun", "-n", "2", sys.executable, "-m", "algoperf_shim", "run"]
    subprocess.run([*command, "--max_global_steps=3"], check=True, timeout=200)
    (facts,) = Path("experiments").rglob("meta_data_0.json")
    assert '"process_count": 2' in facts.read_text()


def test_a_race_of_python_objects_runs_in_jobs(shim):
    def mine(learning_rate=0.1):
        return optax.sgd(learning_rate)

    few = {"rivals": (), "num_seeds": 2, "num_tuning_trials": 2}
    there = api.race(mine, Line(), launcher="slurm", jobs=1, **few)
    here = api.race(mine, Line(), jobs=0, experiment_dir="here", **few)
    assert there.envelopes == here.envelopes
    assert len(list(there.folder.glob(".slurm/*_result.pkl"))) == 2
