import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from algoperf_shim.workloads import adult
from submissions.core import AdamSettings
from submissions.core.hyperparameters import read_settings

from ..support import read_csv

# Its hyperparameter `fate` says how each trial ends.
FICKLE = """
import os
import time
from submissions.nadamw import data_selection, get_batch_size

def init_optimizer_state(workload, params, model_state, hyperparameters, rng):
    return {}, None

def update_params(hyperparameters, current_param_container, optimizer_state, **_):
    if os.path.exists("mended"):
        return optimizer_state, current_param_container, None
    if hyperparameters.fate == "die":
        os._exit(9)
    if hyperparameters.fate == "hang":
        time.sleep(1000)
    if hyperparameters.fate == "raise":
        raise FloatingPointError("it went wrong")
    return optimizer_state, current_param_container, None
"""
# A shell's background job, as CI may be, inherits an ignored Ctrl-C.
INTERRUPTIBLE = """
import signal
from algoperf_shim.cli.main import main
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""
STUDY = ("study", "--workloads=digits", "--experiment_dir=logs")


def endings(pattern):
    return [
        json.loads(p.read_text())["ending"]
        for p in sorted(Path("logs").glob(f"{pattern}/outcome.json"))
    ]


@pytest.mark.slow
@pytest.mark.once
def test_crashes_are_recorded_and_the_rest_go_on(shim):
    Path("fickle.py").write_text(FICKLE)
    Path("fickle.json").write_text(
        json.dumps([{"fate": fate} for fate in ("raise", "die", "live")])
    )
    command = (
        *STUDY,
        "--submissions=fickle.py",
        "--tuning_ruleset=external",
        "--num_studies=1",
        "--max_global_steps=3",
    )
    printed = shim(*command, status=1)
    assert "FloatingPointError: it went wrong" in printed and "status 9" in printed
    assert endings("fickle/study_0/digits_jax/*") == ["crashed", "crashed", "step limit"]
    assert "fickle.py" in Path("logs/fickle/study_0/digits_jax/trial_1/traceback.txt").read_text()
    assert "trial_2 crashed" in shim("score", "logs")
    Path("mended").touch()
    printed = shim(*command, "--jobs=0")
    assert "trial 1: step limit" in printed and "trial 3" not in printed
    assert endings("fickle/study_0/digits_jax/*") == ["step limit"] * 3


@pytest.mark.slow
@pytest.mark.once
def test_a_stuck_trial_is_ended_and_the_rest_go_on(shim):
    Path("fickle.py").write_text(FICKLE)
    Path("fickle.json").write_text('[{"fate": "hang"}, {"fate": "live"}]')
    flags = "--submissions=fickle.py --tuning_ruleset=external --num_studies=1 --stuck_after_sec=15"
    assert "took no step for 15 s" in shim(*STUDY, *flags.split(), "--max_global_steps=3", status=1)
    assert endings("fickle/study_0/digits_jax/*") == ["crashed", "step limit"]


@pytest.mark.slow
@pytest.mark.once
def test_an_interrupted_study_goes_on_and_can_be_scored(shim):
    command = (*STUDY, "--submissions=nadamw,sgd=nesterov", "--num_studies=2")
    first = Path("logs/nadamw/study_0/digits_jax/trial_1/outcome.json")
    with subprocess.Popen(
        [sys.executable, "-c", INTERRUPTIBLE, *command], stderr=subprocess.PIPE, text=True
    ) as run:
        while run.poll() is None and not Path("logs/sgd/study_0/digits_jax/trial_1").exists():
            time.sleep(0.05)
        run.send_signal(signal.SIGINT)
        assert "run the same command again" in run.communicate()[1]
    written = first.stat().st_mtime_ns
    assert "[4/4]" in shim(*command, "--jobs=2")
    assert first.stat().st_mtime_ns == written
    assert endings("*/study_?/digits_jax/trial_1") == ["target reached"] * 4
    assert "Warning" not in shim("score", "logs", "--by=steps", "--output_dir=out", "--strict")
    steps = [
        json.loads(p.read_text())["steps_to_target"] for p in Path("logs/sgd").rglob("outcome.json")
    ]
    assert {"submission": "sgd", "digits": str(sum(steps) / 2)} in read_csv(
        "out/steps_to_targets.csv"
    )
    changed = ("--submissions=nadamw", "--num_studies=1", "--hparam=learning_rate=0.01")
    assert "the label nadamw_v2" in shim(*STUDY, *changed)
    assert first.stat().st_mtime_ns == written


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--submissions=nadamw,muon --hparam=momentum=0.9", "Unknown hyperparameter 'momentum'"),
        ("--submissions=a=adamw,a=lion", "Two submissions are named a"),
        ("--submissions=../a=adamw", "plain name"),
        ("--submissions=tuned_nadamw", "but not for digits"),
        ("--submissions=adamw --workloads=adult --data_dir=.", "algoperf-shim fetch"),
        ("--submissions=adamw --num_tuning_trials=2", "Self-tuning runs one trial"),
        ("--sbatch=gpus=1", "--launcher=slurm"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_runs(shim, tmp_path, flags, message):
    assert message in shim(*STUDY, *flags.split(), status=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.optimized
def test_the_baseline_runs_as_it_was_tuned(shim, tmp_path, data_dir):
    flags = "--submissions=tuned_nadamw --workloads=adult --num_studies=1"
    shim("study", *flags.split(), f"--data_dir={data_dir}")
    used = json.loads(next(tmp_path.rglob("hparams.json")).read_text())
    assert read_settings(AdamSettings, used) == read_settings(AdamSettings, adult.Workload.baseline)
