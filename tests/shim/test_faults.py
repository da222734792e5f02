"""Kills, interrupts and fills the disk at random moments of `run` and `study`.

ALGOPERF_FAULTS sets the number of faults, and `pytest -s` prints the figures. A full disk is a
limit on the size of files, unless ALGOPERF_SMALL_DISK names a small file system that may be filled.
"""

import collections
import contextlib
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from algoperf_shim.runner.store import checkpoint

from ..support import ROOT, assert_close, read_csv
from .test_run import tensorboard_steps

FAULTS = int(os.environ.get("ALGOPERF_FAULTS", 4))
SMALL_DISK = os.environ.get("ALGOPERF_SMALL_DISK")
LINE = ROOT / "tests" / "line.py"
# A shell's background job, as CI may be, inherits an ignored Ctrl-C.
PROGRAM = """
import signal
from algoperf_shim.cli.main import main
signal.signal(signal.SIGINT, signal.default_int_handler)
print(flush=True)
main()
"""
COMMANDS = {
    "run": f"run --workload={LINE} --resume_last_run --num_tuning_trials=2",
    "study": f"study --workloads={LINE} --submissions=nadamw --num_studies=2",
}
EVALUATIONS = 2 * 41
FLAGS = ("--max_global_steps=200", "--hparam=step_hint_factor=5", "--hparam=weight_average=ema")
KINDS = ("interrupt", "full disk", "kill")


def evaluations(root):
    with contextlib.suppress(OSError):
        return sum(p.read_bytes().count(b"\n") - 1 for p in root.rglob("eval_measurements.csv"))
    return 0


def wait_for_a_moment(process, root, rng):
    """One in five falls in the start-up. The others follow a random evaluation."""
    if rng.random() < 0.2:
        time.sleep(rng.uniform(0, 3))
        return
    starts, done = len(list(root.rglob("flags_*"))), evaluations(root)
    goal = rng.randint(done, min(done + 30, EVALUATIONS - 8)) if done < EVALUATIONS - 8 else 0
    while process.poll() is None and len(list(root.rglob("flags_*"))) == starts:
        time.sleep(0.01)
    while process.poll() is None and evaluations(root) < goal:
        time.sleep(0.002)
    time.sleep(rng.uniform(0, 0.01))


def fill_disk(process, root):
    if SMALL_DISK:
        with contextlib.suppress(OSError), (root.parent / "ballast").open("wb", 0) as file:
            while True:
                file.write(bytes(2**20))
        return
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(int(entry.name)) == process.pid:
                resource.prlimit(int(entry.name), resource.RLIMIT_FSIZE, (0, 0))


def inject(kind, argv, root, rng):
    """Returns the seconds until every process had ended, or `None` if the fault came too late."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-c", PROGRAM, *argv]
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            process.stdout.readline()
            wait_for_a_moment(process, root, rng)
            is_late = len(list(root.rglob("outcome.json"))) == 2
            assert is_late or process.poll() is None, process.stdout.read()
            started = time.monotonic()
            if kind == "full disk":
                fill_disk(process, root)
            elif not is_late:  # A terminal signals the whole group, and `kill` only the first.
                send = rng.choice([os.kill, os.killpg])
                send(process.pid, signal.SIGKILL if kind == "kill" else signal.SIGINT)
            printed = process.communicate(timeout=60)[0]  # The workers hold the pipe as well.
            seconds = time.monotonic() - started
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            (root.parent / "ballast").unlink(missing_ok=True)
    if is_late or (process.returncode == 0 and kind == "full disk"):
        return None
    assert process.returncode == {"kill": -9, "interrupt": 130, "full disk": 2}[kind], printed
    if kind == "full disk":
        assert str(root) in printed.rpartition("Error: ")[2] and "Traceback" not in printed, printed
    return seconds


def assert_same_trials(root, whole):
    trials = sorted(path.relative_to(whole) for path in whole.rglob("trial_*"))
    assert len(trials) == 2
    for trial in trials:
        got, wanted = root / trial, whole / trial
        for name in ("measurements.csv", "eval_measurements.csv"):
            keys = ("global_step", "loss", "grad_norm", "validation/hash")
            tables = ([list(map(r.get, keys)) for r in read_csv(f / name)] for f in (got, wanted))
            assert next(tables) == next(tables)
        assert tensorboard_steps(got, "loss") == tensorboard_steps(wanted, "loss")
        if saved := checkpoint.load_latest(got):
            assert_close(saved.leaves, checkpoint.load_latest(wanted).leaves)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit")
@pytest.mark.parametrize("name", COMMANDS)
def test_every_fault_ends_all_processes_and_loses_nothing(shim, tmp_path, monkeypatch, name):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    command, rng = (*COMMANDS[name].split(), *FLAGS), random.Random(name)
    shim(*command, "--experiment_dir=whole", "--save_checkpoints")
    root = Path(SMALL_DISK or tmp_path) / "faulted"
    assert not SMALL_DISK or shutil.disk_usage(SMALL_DISK).total < 2**28
    times, count, experiments = collections.defaultdict(list), 0, 0
    while count < FAULTS / 2:
        # Even with few faults, one command meets a full disk and Ctrl-C without checkpoints.
        saving = "--save_checkpoints" if (experiments + len(name)) % 3 else "--nosave_checkpoints"
        argv = (*command, f"--experiment_dir={root}", saving)
        for _ in range(3):  # The later faults strike a run that is itself resumed.
            kind = KINDS[(count + experiments + len(name)) % 3]
            if count >= FAULTS / 2 or (seconds := inject(kind, argv, root, rng)) is None:
                break
            times[kind].append(seconds)
            count += 1
        shim(*argv)
        assert_same_trials(root, tmp_path / "whole")
        shutil.rmtree(root)
        experiments += 1
    slowest = {kind: f"{len(found)}, at most {max(found):.1f} s" for kind, found in times.items()}
    print(f"\n{name}: {experiments} experiments ended bit-identical. {slowest}")
