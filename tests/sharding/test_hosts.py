"""Real processes, joined over loopback."""

import os
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim.errors import ShimError
from algoperf_shim.runner.launch.cluster import Place, find_place, first_host, joined
from algoperf_shim.runner.store import checkpoint

from ..support import ROOT, TOY_FILE, assert_close, read_csv

SLURM = {
    "SLURM_JOB_ID": "1230042",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_PROCID": "1",
}


def test_flags_come_before_slurm():
    assert find_place(None, None, None, {}) is None
    assert find_place(None, None, None, {**SLURM, "SLURM_STEP_NUM_TASKS": "1"}) is None
    assert find_place(None, 1, None, SLURM) is None
    assert find_place(None, None, None, SLURM) == Place("gpu07:20042", 2, 1)
    assert find_place("a:1", None, 0, SLURM) == Place("a:1", 2, 0)


@pytest.mark.parametrize(
    ("nodes", "address", "bound_to"),
    [
        ("gpu-07", "127.0.0.1:20042", "127.0.0.1:20042"),
        ("gpu[07]", "127.0.0.1:20042", "127.0.0.1:20042"),
        ("gpu[07,09]", "gpu07:20042", None),
        ("gpu07,spare", "gpu07:20042", None),
    ],
)
def test_on_one_node_the_coordinator_listens_on_the_loopback_address(nodes, address, bound_to):
    place = find_place(None, None, None, SLURM | {"SLURM_STEP_NODELIST": nodes})
    with mock.patch("algoperf_shim.runner.launch.cluster.jax") as stand_in, joined(place):
        given = stand_in.distributed.initialize.call_args.kwargs
    assert (given["coordinator_address"], given["coordinator_bind_address"]) == (address, bound_to)


@pytest.mark.parametrize(
    "flags, message",
    [(("a:1", 2, None), "all of"), (("a", 2, 0), "HOST:PORT"), (("a:1", 2, 2), "below 2")],
)
def test_bad_flags_are_explained(flags, message):
    with pytest.raises(ShimError, match=message):
        find_place(*flags, {})


_NUMBER = st.from_regex(r"[0-9]{1,3}", fullmatch=True)
_PART = st.tuples(st.sampled_from(["n", "gpu-", "a.b"]), st.lists(_NUMBER, min_size=1, max_size=3))


@given(st.lists(_PART, min_size=1, max_size=3), st.sampled_from(",-"), st.booleans())
def test_the_first_host_of_a_node_list(parts, joint, has_more):
    nodes = "".join(f"{name}[{joint.join(numbers)}]" for name, numbers in parts)
    expected = "".join(name + numbers[0] for name, numbers in parts)
    assert first_host(nodes + ",other[1-2]" * has_more) == expected


def start(folder, processes, *flags, devices=1, module="algoperf_shim"):
    """Only the first process is told of the real folder, since no other may touch it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    return [
        subprocess.Popen(
            [
                *(sys.executable, "-m", module, "run", *flags),
                f"--experiment_dir={folder / 'unused' if index else folder}",
                *("--experiment_name=run", f"--coordinator_address={address}"),
                *(f"--num_processes={processes}", f"--process_id={index}"),
            ],
            cwd=ROOT,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index in range(processes)
    ]


def finish(processes, status=0):
    try:
        printed = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [status] * len(processes), printed
    # Gloo announces its connections.
    return ["".join(x for x in text.splitlines(True) if "[Gloo]" not in x) for text in printed]


def weights(trial):
    return {p: x for p, x in checkpoint.load_latest(trial).leaves.items() if p[0] == "params"}


@pytest.mark.slow
@pytest.mark.once
def test_a_job_that_is_killed_and_resized_equals_one_process(tmp_path):
    flags = [f"--workload={TOY_FILE}", "--submission_path=schedule_free", "--eval_period_steps=20"]
    flags += ["--max_global_steps=200", "--hparam=sharding=full"]
    finish(start(tmp_path / "one", 1, *flags))
    one, two = (tmp_path / name / "run" / "toy_jax" / "trial_1" for name in ("one", "two"))

    first, second = start(tmp_path / "two", 2, *flags)
    deadline = time.monotonic() + 120
    while not list(two.glob("checkpoint_[1-9][0-9]*.zip")) and time.monotonic() < deadline:
        time.sleep(0.01)
    second.kill()
    second.communicate()
    assert "--resume_last_run" in finish([first], status=1)[0]

    flags.append("--resume_last_run")
    printed = finish(start(tmp_path / "two", 2, *flags, "--max_global_steps=160", devices=2))
    assert "step limit" in printed[0] and printed[1].strip() == ""
    finish(start(tmp_path / "two", 1, *(x.replace("=full", "=replicated") for x in flags)))

    assert_close(weights(two), weights(one), atol=1e-5)
    steps = (
        [row["global_step"] for row in read_csv(t / "eval_measurements.csv")] for t in (one, two)
    )
    assert next(steps) == next(steps)
    assert not (tmp_path / "two" / "unused").exists()


@pytest.mark.slow
def test_processes_read_their_own_rows_and_agree_on_the_clock(tmp_path):
    flags = ["--max_global_steps=30", "--hparam=sharding=optimizer_state"]
    flags.append(f"--workload={ROOT / 'tests' / 'sharding' / 'smooth_digits.py'}")
    finish(start(tmp_path / "one", 1, *flags))
    finish(start(tmp_path / "two", 2, *flags, "--eval_period_sec=0.02"))
    one, two = (
        tmp_path / name / "run" / "smooth_digits_jax" / "trial_1" for name in ("one", "two")
    )
    assert_close(weights(two), weights(one), atol=1e-5)
    printed = finish(start(tmp_path / "two", 2, *flags), status=2)
    assert "already holds an experiment" in printed[0] and printed[1].strip() == ""


@pytest.mark.slow
@pytest.mark.once
def test_processes_echo_at_the_same_steps(tmp_path):
    """Only the first has a slow loader. Together they must take the steps of that one alone."""
    flags = ["--submission_path=nadamw", f"--workload={TOY_FILE}", "--loader_sec=6"]
    flags += ["--hparam=echo_limit=3", "--max_global_steps=180", "--tuning_ruleset=self"]
    counts = []
    for processes in (1, 2):
        folder = tmp_path / str(processes)
        finish(start(folder, processes, *flags, module="tests.made_up_clock"))
        leaves = checkpoint.load(next(folder.rglob("checkpoint_180.zip"))).leaves
        counts.append([int(leaves["optimizer_state", name]) for name in ("step", "repeats")])
    (steps, echoes), together = counts
    assert together == [steps, echoes] and steps == 180 + echoes and echoes > 350
