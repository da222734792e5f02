"""What one device holds and computes at the official shapes. As a module, it prints both."""

import collections
import json
import math
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from algoperf_shim.runner.plan.loading import builtin_names
from submissions import _jax_versions
from submissions.core import Gradient, init_state
from submissions.core.step import Carry, jitted
from submissions.core.trial import Trial

from ..described import Described
from ..support import python, submission

WORKLOADS = ("criteo1tb", "finewebedu_lm")
MATRIX_OPTIMIZERS = ("kl_soap", "muon", "normuon", "shampoo", "soap", "sprint")


@pytest.mark.slow
@pytest.mark.once
def test_state_and_work_are_sharded(test_files):
    printed = python("-m", __name__, test_files / "upstream" / "workloads.json", devices=8)
    print(printed)
    memory, flop_shares = map(json.loads, printed.splitlines())
    assert len(memory) == 2 * len(builtin_names()) and max(memory.values()) <= 1.15
    assert len(flop_shares) == 2 * len(MATRIX_OPTIMIZERS)
    assert max(flops for flops, _ in flop_shares.values()) <= 1.5


def prepared(name, workload, mode):
    trial = Trial(submission(name).SUBMISSION, workload, {"sharding": mode}, workload.params)
    return trial, jax.eval_shape(init_state, trial.config, workload.params)


def memory_share(name, workload):
    trial, state = prepared(name, workload, "optimizer_state")
    places = jax.tree.leaves(trial.config.layout.for_state(state))
    shapes = [leaf.shape for leaf in jax.tree.leaves(state)]
    own = sum(np.prod(place.shard_shape(s)) for place, s in zip(places, shapes, strict=True))
    return own / sum(map(np.prod, shapes))


def decomposed(jaxpr):
    """Yields each stack as a GPU gets it. Under `shard_map`, its shape is that on one device."""
    for equation in _jax_versions.open_jaxpr(jaxpr)[0].eqns:
        if equation.primitive.name in ("eigh", "qr", "cholesky"):
            yield equation.primitive.name, equation.invars[0].aval.shape
        bodies = _jax_versions.inner_jaxprs(equation)
        for body in bodies[-1:] if equation.params.get("branches_platforms") else bodies:
            yield from decomposed(body)


def work(name, workload, mode):
    """The update's FLOPs by XLA's count, and each decomposition's matrices of each size."""
    trial, state = prepared(name, workload, mode)
    batch = {"targets": np.zeros(jax.device_count(), np.float32)}
    gradient = Gradient(np.float32(1), workload.params, np.float32(1), None, None)
    carry, rng = Carry(state, workload.params, None), jax.random.PRNGKey(0)
    apply_gradients = jitted(trial.config).apply_gradients
    traced = apply_gradients.trace(trial.config, carry, gradient, batch, rng, None, False)
    compiled, matrices = traced.lower().compile(), collections.Counter()
    for routine, (count, size, _) in decomposed(traced.jaxpr):
        # A step of subspace iteration has two Cholesky calls in its trace for each matrix.
        matrices[routine, size] += count / 2 if routine == "cholesky" else count
    assert matrices or name in ("muon", "normuon")
    return compiled.cost_analysis()["flops"], matrices


def work_shares(name, workload):
    """XLA counts nothing for a decomposition, so those are weighed apart, by their size cubed."""
    flops, matrices = work(name, workload, "optimizer_state")
    all_flops, all_matrices = work(name, workload, "replicated")
    assert matrices == {key: math.ceil(n / jax.device_count()) for key, n in all_matrices.items()}
    own, whole = (sum(n * key[1] ** 3 for key, n in m.items()) for m in (matrices, all_matrices))
    return flops / all_flops, own / whole if whole else 0


if __name__ == "__main__":
    facts = json.loads(Path(sys.argv[1]).read_text())
    for share, names in ((memory_share, builtin_names()), (work_shares, MATRIX_OPTIMIZERS)):
        shares = {
            f"{name} on {key}": share(name, Described(facts[key]))
            for name in names
            for key in WORKLOADS
        }
        n = jax.device_count()
        print(json.dumps({case: np.multiply(x, n).round(3).tolist() for case, x in shares.items()}))
