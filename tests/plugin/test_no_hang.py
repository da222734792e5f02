"""No transformation gives LAPACK a batch on a CPU, since two such calls at once can deadlock.

As a module, it trains each matrix submission on matrices large enough for jaxlib's thread pool.
"""

import math
import os
import re
import sys

import jax
import numpy as np
import pytest

from submissions.optim import scale_by_kl_soap, scale_by_shampoo, scale_by_soap, scale_by_tiled_soap

from ..support import python

LAPACK_OPERAND = re.compile(r"custom_call @(?:lapack|blas)_.* : \(tensor<((?:\d+x)+)f32>")


@pytest.mark.parametrize("ensemble", [False, True], ids=["plain", "under vmap"])
@pytest.mark.parametrize(
    "make", [scale_by_kl_soap, scale_by_shampoo, scale_by_soap, scale_by_tiled_soap]
)
def test_lapack_gets_one_matrix_at_a_time(make, ensemble):
    transform = make()

    def first_update(grads):
        return transform.update(grads, transform.init(grads))

    grads = [np.ones((3, 8, 16) if ensemble else (8, 16), np.float32)] * 4
    traced = jax.jit(jax.vmap(first_update) if ensemble else first_update).trace(grads)
    operands = LAPACK_OPERAND.findall(traced.lower(lowering_platforms=("cpu",)).as_text())
    assert operands and all(math.prod(map(int, x.split("x")[:-3])) == 1 for x in operands)


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.optimized
@pytest.mark.parametrize(("cores", "devices"), [("all", 1), ("one", 4)])
def test_every_matrix_submission_ends(cores, devices, tmp_path):
    printed = python("-m", __name__, cores, tmp_path, devices=devices)
    assert printed.count("step limit") + printed.count("target reached") == 5


if __name__ == "__main__":
    from algoperf_shim.cli.main import run_command

    if sys.argv[1] == "one" and sys.platform == "linux":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for name in ("kl_soap", "muon", "shampoo", "soap", "sprint"):
        often = ["--hparam=precondition_frequency=1"] * (name != "muon")
        flags = [f"--submission_path={name}", f"--experiment_dir={sys.argv[2]}", *often]
        assert run_command(["run", *flags, "--max_global_steps=40"]) == 0
