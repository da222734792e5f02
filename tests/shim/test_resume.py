"""Checkpoints, and runs that are interrupted."""

import errno
import json
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from algoperf_shim.errors import ShimError
from algoperf_shim.runner.store import checkpoint
from algoperf_shim.runner.store.restore import restore

from ..support import TOY_FILE, assert_close, read_csv
from .test_run import tensorboard_steps

pytestmark = [pytest.mark.devices, pytest.mark.once]

# The learning rate is too low to reach the target, so the step limit ends each run.
RUN = ("run", "--hparam=learning_rate=1e-5", "--eval_period_steps=10", "--rng_seed=7")


def trial(name):
    (folder,) = Path("experiments", name).glob("*_jax/trial_1")
    return folder


def assert_same_run(name, expected):
    assert_close(*(checkpoint.load_latest(trial(n)).leaves for n in (name, expected)))
    for file in ("measurements.csv", "eval_measurements.csv"):
        columns = ("global_step", "loss", "validation/loss")
        got, wanted = (
            [[r.get(c) for c in columns] for r in read_csv(trial(n) / file)]
            for n in (name, expected)
        )
        assert got == wanted
    assert tensorboard_steps(trial(name), "loss") == tensorboard_steps(trial(expected), "loss")


@pytest.mark.parametrize("workload", ["digits", TOY_FILE], ids=["seekable", "generator"])
@pytest.mark.slow
@pytest.mark.once
def test_a_damaged_checkpoint_falls_back_to_the_one_before(shim, workload):
    command = (*RUN, f"--workload={workload}")
    shim(*command, "--experiment_name=whole", "--max_global_steps=40")
    shim(*command, "--experiment_name=cut", "--max_global_steps=30")
    newest = trial("cut") / "checkpoint_30.zip"
    newest.write_bytes(newest.read_bytes()[:-100])
    # The seed, the period and the override come from the first run.
    printed = shim(
        "run",
        f"--workload={workload}",
        "--experiment_name=cut",
        "--max_global_steps=40",
        "--resume_last_run",
    )
    assert "checkpoint_30.zip is damaged" in printed
    assert_same_run("cut", "whole")
    assert (trial("cut") / "flags_1.json").exists()


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_bit_identical(shim):
    command = (*RUN, "--max_global_steps=600")
    shim(*command, "--experiment_name=whole")
    argv = [
        sys.executable,
        "-m",
        "algoperf_shim",
        *command,
        "--experiment_name=killed",
        "--resume_last_run",
    ]
    # Before any checkpoint, in the middle of writing one, and just after two others.
    for sign in (
        "flags_0.json",
        ".checkpoint_[3-9]0.zip.partial",
        "checkpoint_1[3-9]0.zip",
        "checkpoint_3?0.zip",
    ):
        with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            while run.poll() is None and not any(Path("experiments/killed").glob(f"*/*/{sign}")):
                time.sleep(0.0002)
            run.kill()
    assert (trial("killed") / "flags_1.json").exists()
    shim(*argv[3:])
    assert_same_run("killed", "whole")


def test_a_resume_that_would_change_the_experiment_is_refused(shim):
    shim(*RUN, "--experiment_name=a", "--max_global_steps=10")
    before = {path: path.read_bytes() for path in trial("a").iterdir()}
    resume = ("run", "--experiment_name=a", "--resume_last_run")
    assert "rng_seed 7, not 8" in shim(*resume, "--rng_seed=8", status=2)
    assert "nadamw, not adamw" in shim(*resume, "--submission_path=adamw", status=2)
    assert "another learning_rate" in shim(*resume, "--hparam=learning_rate=1", status=2)
    assert "step limit" in shim(*resume, "--max_global_steps=10")
    assert {path: path.read_bytes() for path in trial("a").iterdir()} == before
    for path in trial("a").glob("checkpoint_*"):
        path.write_text("?")
    assert "Every checkpoint" in shim(*resume, status=2)
    assert (trial("a") / "measurements.csv").read_bytes() == before[trial("a") / "measurements.csv"]


def test_every_kind_of_leaf_comes_back(tmp_path):
    def state(n):
        return {
            "bf16": jnp.full((2, 3), n, jnp.bfloat16),
            "empty": np.zeros((0, 2)),
            "key": jax.random.key(n),
            "nested": (None, [n, n / 3, str(n), bool(n)]),
            "function": len,
        }

    checkpoint.save(tmp_path, 1, {"s": state(5), "model_state": {"late": {"x": jnp.ones(2)}}}, {})
    back = restore(checkpoint.load_latest(tmp_path), {"s": state(0), "model_state": None})
    assert_close(back["model_state"], {"late": {"x": np.ones(2)}})
    for got, wanted in zip(jax.tree.leaves(back["s"]), jax.tree.leaves(state(5)), strict=True):
        assert np.all(got == wanted) and getattr(got, "dtype", 0) == getattr(wanted, "dtype", 0)
    with pytest.raises(ShimError, match="differ at s/bf16"):
        restore(checkpoint.load_latest(tmp_path), {"s": {**state(0), "bf16": jnp.ones(1)}})


@given(position=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_a_flipped_bit_never_gives_wrong_values(tmp_path, position, bit):
    for step in (1, 2):
        checkpoint.save(tmp_path, step, {"x": np.full(8, step)}, {"step": step})
    data = bytearray((tmp_path / "checkpoint_2.zip").read_bytes())
    data[int(position * len(data))] ^= 1 << bit
    (tmp_path / "checkpoint_2.zip").write_bytes(data)
    loaded = checkpoint.load_latest(tmp_path)
    assert_close(loaded.leaves, {("x",): np.full(8, loaded.progress["step"])})


@pytest.mark.parametrize(
    ("function", "error"),
    [
        ("pathlib.Path.open", OSError(errno.EIO, "Input/output error")),
        ("pathlib.Path.open", PermissionError(errno.EACCES, "Permission denied")),
        ("zipfile.ZipFile.read", MemoryError()),
        ("jax.numpy.array", jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")),
        ("jax.device_put", jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")),
    ],
)
def test_a_read_error_or_a_lack_of_memory_leaves_a_checkpoint_in_place(tmp_path, function, error):
    fresh = {"params": {"w": jnp.zeros(2)}}
    for step in (1, 2):
        checkpoint.save(tmp_path, step, {"params": {"w": jnp.full(2, float(step))}}, {})
    with (
        mock.patch(function, side_effect=error),
        pytest.raises(ShimError, match=r"checkpoint_2\.zip could not be loaded .* left as it is"),
    ):
        restore(checkpoint.load_latest(tmp_path), fresh)
    assert restore(checkpoint.load_latest(tmp_path), fresh)["params"]["w"].tolist() == [2, 2]


def test_the_documented_format_is_read_and_a_later_one_refused(tmp_path):
    def write(version):
        leaf = {"path": ["params", "w"], "kind": "jax", "dtype": "float32", "shape": [2]}
        with zipfile.ZipFile(tmp_path / "checkpoint_3.zip", "w") as file:
            file.writestr(
                "manifest.json",
                json.dumps({"format_version": version, "progress": {}, "leaves": [leaf]}),
            )
            file.writestr("leaves/0", bytes.fromhex("0000803f000000c0"))

    write(1)
    assert checkpoint.load_latest(tmp_path).leaves["params", "w"].tolist() == [1, -2]
    write(checkpoint.FORMAT_VERSION + 1)
    with pytest.raises(ShimError, match="Upgrade"):
        checkpoint.load_latest(tmp_path)
