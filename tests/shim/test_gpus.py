"""Each process on a machine gets GPUs of its own. A script stands in for nvidia-smi."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim.runner.launch.cluster import find_place, tasks_by_node
from algoperf_shim.runner.launch.gpus import visible_gpus, worker_variables

from ..support import ROOT, python

SRUN = {
    "SLURM_JOB_ID": "1",
    "SLURM_STEP_NODELIST": "gpu[1-3]",
    "SLURM_STEP_NUM_TASKS": "10",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),2",
    "SLURM_GPUS_ON_NODE": "4",
    "CUDA_VISIBLE_DEVICES": "0,1,2,3",
    **{"SLURM_PROCID": "9", "SLURM_NODEID": "2", "SLURM_LOCALID": "1"},
}


@pytest.fixture
def four_gpus(tmp_path):
    lines = "".join(f"echo 'GPU {n}: A100 (UUID: GPU-{n})'\n" for n in range(4))
    (script := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
    script.chmod(0o755)
    return {"PATH": str(tmp_path)}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [2, 3]),
        ({"SLURM_PROCID": "5", "SLURM_NODEID": "1"}, [1]),
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, None),  # Slurm has bound the task already.
        ({"JAX_LOCAL_DEVICE_IDS": "3"}, None),
        ({"CUDA_VISIBLE_DEVICES": "", "SLURM_GPUS_ON_NODE": "0"}, None),
    ],
)
def test_under_srun(changes, expected):
    assert find_place(None, None, None, SRUN | changes).local_device_ids == expected


def test_processes_that_meet_on_loopback_share_one_machine(four_gpus):
    assert find_place("127.0.0.1:1", 2, 1, four_gpus).local_device_ids == [2, 3]
    assert find_place("other:1", 2, 1, four_gpus).local_device_ids is None
    assert visible_gpus({**four_gpus, "CUDA_VISIBLE_DEVICES": "-1"}) == visible_gpus({}) == []


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(1, 12)), min_size=1, max_size=4))
def test_slurms_short_form_expands(groups):
    text = ",".join(f"{tasks}(x{nodes})" if nodes > 1 else str(tasks) for tasks, nodes in groups)
    assert tasks_by_node(text) == [tasks for tasks, nodes in groups for _ in range(nodes)]


@given(st.integers(1, 9), st.integers(2, 9))
def test_workers_share_a_gpu_only_if_they_must_and_then_reserve_nothing(count, workers):
    found = [worker_variables(list("abcdefghi"[:count]), workers, i) for i in range(workers)]
    used = [gpu for variables in found for gpu in variables["CUDA_VISIBLE_DEVICES"].split(",")]
    assert (len(set(used)) == len(used)) == (workers <= count)
    assert all(("XLA_PYTHON_CLIENT_PREALLOCATE" in v) == (workers > count) for v in found)


@pytest.mark.slow
@pytest.mark.once
def test_the_workers_of_a_study_see_their_own_gpus(four_gpus, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", four_gpus["PATH"], prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    note = "open(f'seen_{os.getpid()}', 'w').write(repr(os.environ.get('CUDA_VISIBLE_DEVICES')))"
    (tmp_path / "noting.py").write_text(f"import os\n{note}\n{(ROOT / 'tests/toy.py').read_text()}")
    flags = ["--workloads=noting.py", "--num_studies=2", "--jobs=2", "--max_global_steps=1"]
    python("-m", "algoperf_shim", "study", "--submissions=nadamw", *flags, cwd=tmp_path)
    seen = sorted(path.read_text() for path in tmp_path.glob("seen_*"))
    assert seen == ["'0,1'", "'2,3'", "None"]
