"""Each mode on several devices follows one device. As a module, it saves the runs' weights."""

import sys

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from algoperf_shim.runner.plan.loading import builtin_names
from algoperf_shim.runner.trial.compiles import compiles
from algoperf_shim.workloads import load_workload

from .. import full_rank
from ..support import ROOT, Run, assert_close, python, training_part
from ..toy import Toy

MODES = ("replicated", "optimizer_state", "full")
CASES = {name: (name, {}, 1e-5) for name in builtin_names()} | {
    "muon in float32": ("muon", {"newton_schulz_dtype": "float32"}, 1e-5),
    "normuon": ("normuon", {"newton_schulz_dtype": "float32"}, 1e-5),
    "hyperball": ("muon", {"hyperball": True, "newton_schulz_dtype": "float32"}, 1e-5),
    # A sum in another order flips roundings to a narrow type. In bfloat16 each is 0.4% of a step.
    "muon": ("muon", {}, 5e-4),
    "bfloat16": ("momentum", {"precision": "bfloat16"}, 5e-4),
    "float16": ("momentum", {"precision": "float16", "loss_scale": 8}, 5e-4),
    "fp8": ("momentum", {"precision": "fp8_hybrid", "fp8_scaling": "delayed"}, 5e-3),
    "shampoo": ("shampoo", {"precondition_frequency": 5}, 1e-5),
    "soap": ("soap", {"precondition_frequency": 5}, 1e-5),
    "parts and a window": (
        "adamw",
        {"grad_accumulation_steps": 2, "weight_average": "window"},
        1e-5,
    ),
}
# On the toy model, rounding would choose a part of these optimizers' bases.
OF_FULL_RANK = ("kl_soap", "soap", "sprint")
# Each case meets every mode, and both device counts.
PLAN = {1: ["replicated"], 4: ["replicated", "full"], 8: ["optimizer_state"]}


@pytest.mark.slow
@pytest.mark.once
def test_several_devices_equal_one(tmp_path):
    for devices, modes in PLAN.items():
        python("-m", __name__, tmp_path, *modes, devices=devices)
    one, *others = (np.load(tmp_path / f"{n}_{mode}.npz") for n in PLAN for mode in PLAN[n])
    gaps = {case: max(np.abs(other[case] - one[case]).max() for other in others) for case in one}
    print({case: f"{gap:.0e}" for case, gap in gaps.items()})
    limits = {case: limit for case, (*_, limit) in CASES.items()} | {"tensor-parallel": 1e-5}
    assert {case: gap for case, gap in gaps.items() if not gap < limits[case]} == {}


def fraction_per_device(tree):
    """Of the tree's bytes, on the first device."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return sum(x.addressable_data(0).nbytes for x in leaves) / sum(x.nbytes for x in leaves)


@pytest.mark.devices
@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("name", ["nadamw", "schedule_free"])
def test_stays_sharded_through_evaluation_and_resume_with_one_compile(name, mode):
    keys, workload = {"sharding": mode}, Toy()
    with compiles() as names:
        expected = Run(name, keys, workload).train(6).snapshot()
        run = Run(name, keys, workload).train(2).prepare_for_eval()
        assert fraction_per_device(run.state) < 1.15 / jax.device_count()
        assert fraction_per_device(run.params) == 1  # The official evaluation takes nothing else.
        run = run.train(1).prepare_for_eval().resumed().train(3)
    assert sum("train_step" in name for name in names) == 1
    assert_close(training_part(run.snapshot()), training_part(expected))
    assert fraction_per_device(training_part((run.state,))) < 1.15 / jax.device_count()
    assert fraction_per_device(run.params) == pytest.approx(
        1 / jax.device_count() if mode == "full" else 1, 0.1
    )


def tensor_parallel_run(mode):
    workload = load_workload(str(ROOT / "examples" / "tensor_parallel.py"))[1]
    queue = workload._build_input_queue(jax.random.PRNGKey(0), "train", "", 64)
    keys = {"sharding": mode, "warmup_steps": 2, "grad_clip": 0.5}
    run = Run("momentum", keys, workload, lambda _: next(queue)).train(20).prepare_for_eval()
    if jax.device_count() > 1:
        assert (
            fraction_per_device(run.params["up"]) == 0.5 and fraction_per_device(run.state) < 0.52
        )
    return run


if __name__ == "__main__":
    for mode in sys.argv[2:]:
        runs = {"tensor-parallel": tensor_parallel_run(mode)}
        for case, (name, keys, _) in CASES.items():
            model = (full_rank.FullRank(), full_rank.make_batch) * (name in OF_FULL_RANK)
            run = Run(name, {"dropout_rate": 0.1, "sharding": mode, **keys}, *model)
            runs[case] = run.train(10).prepare_for_eval().train(10).prepare_for_eval()
        weights = {case: ravel_pytree(run.snapshot()[1:])[0] for case, run in runs.items()}
        np.savez(f"{sys.argv[1]}/{jax.device_count()}_{mode}.npz", **weights)
