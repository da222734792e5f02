"""What one device holds and computes at the official shapes. As a module, it prints both shares."""

import functools
import json
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from algoperf_shim.runner.submission import builtin_names
from submissions.core.trial import Trial

from ..described import Described
from ..support import python, submission

WORKLOADS = ("criteo1tb", "finewebedu_lm")
SPREAD = ("muon", "shampoo", "soap", "sprint")


@pytest.mark.slow
@pytest.mark.once
def test_state_and_work_are_shared_out(test_files):
    printed = python("-m", __name__, test_files / "upstream" / "workloads.json", devices=8)
    print(printed)
    memory, work = map(json.loads, printed.splitlines())
    assert len(memory) == 2 * len(builtin_names()) and max(memory.values()) <= 1.15
    assert len(work) == 2 * len(SPREAD) and max(work.values()) <= 1.5


def prepared(name, workload, mode):
    trial = Trial(submission(name).SUBMISSION, workload, {"sharding": mode})
    return trial, jax.eval_shape(functools.partial(trial.init, model_state=None), workload.params)


def memory_share(name, workload):
    trial, state = prepared(name, workload, "optimizer_state")
    places = jax.tree.leaves(trial.program.layout.for_state(state))
    shapes = [leaf.shape for leaf in jax.tree.leaves(state)]
    own = sum(np.prod(place.shard_shape(s)) for place, s in zip(places, shapes, strict=True))
    return own / sum(map(np.prod, shapes))


def flops(name, workload, mode):
    trial, state = prepared(name, workload, mode)
    batch = {"targets": np.zeros(jax.device_count(), np.float32)}
    traced = trial.trace((state, workload.params, None), batch, jax.random.PRNGKey(0))
    compiled = traced.lower().compile()
    # XLA counts nothing for a call to LAPACK. Ten times the cube is more than any of these takes.
    stacks = re.findall(r"= \(?f32\[([\d,]+)\].*custom_call_target=\"lapack", compiled.as_text())
    shapes = [list(map(int, stack.split(","))) for stack in stacks]
    assert shapes or name == "muon"
    return compiled.cost_analysis()["flops"] + sum(10.0 * np.prod(s) * s[-1] for s in shapes)


def work_share(name, workload):
    return flops(name, workload, "optimizer_state") / flops(name, workload, "replicated")


if __name__ == "__main__":
    facts = json.loads(Path(sys.argv[1]).read_text())
    for share, names in ((memory_share, builtin_names()), (work_share, SPREAD)):
        times_devices = {
            f"{name} on {key}": round(share(name, Described(facts[key])) * jax.device_count(), 3)
            for name in names
            for key in WORKLOADS
        }
        print(json.dumps(times_devices))
