"""The model's FLOPs and transfers are those of XLA's own partitioned program.

As a module, with four devices, it prints both for the cases that it is given.
"""

import json
import sys

import jax
import numpy as np
import pytest

from algoperf_shim.cost import estimate, facts, memory
from algoperf_shim.cost.hlo import contents_of
from algoperf_shim.cost.stand_in import empty_batch
from algoperf_shim.runner.plan.loading import load_submission
from submissions.core import StepConfig
from submissions.core.step import jitted

from ..support import python

# With the least and the most that the model may make of XLA's transfers. It is exact for stacks
# that divide among the devices, as sprint's blocks do, and rough for those that don't.
CASES = {"sprint fastmri": (0.99, 1.01), "sprint ogbg": (0.99, 1.01), "soap ogbg": (0.5, 2)}


@pytest.mark.slow
@pytest.mark.once
def test_the_steady_step_is_as_xla_compiles_it():
    printed = python("-m", __name__, *CASES, devices=4)
    print(printed)
    rows = [json.loads(line) for line in printed.splitlines()]
    assert len(rows) == len(CASES)
    for row in rows:
        least, most = CASES[row["case"]]
        assert least < row["received"]["model"] / row["received"]["xla"] < most
        # XLA also counts elementwise arithmetic.
        assert row["flops"]["model"] == pytest.approx(row["flops"]["xla"], rel=0.05)


def compare(name, workload):
    submission = load_submission(name)
    trial = memory.official_trial(submission, None, facts.official_facts()[workload])
    tracer, _ = estimate._TracedStep(trial, "omit", np.arange(1)).count_cost(np.ones(1, bool))
    shapes = trial.workload.shapes
    config = StepConfig.create(submission.definition, trial.workload, shapes, trial.settings)
    config = config.with_periodic_work("omit")
    arguments = (trial.state, shapes, None, empty_batch(4), np.zeros(2, np.uint32), None, False)
    compiled = jitted(config).train_step.trace(config, *arguments).lower().compile()
    # The fraction of a collective's result that a device receives from the three others, on a ring.
    fractions = {"all-gather": 0.75, "all-to-all": 0.75, "all-reduce": 1.5, "collective-permute": 1}
    received = sum(
        fractions[kind] * size
        for kind, size in contents_of(compiled.as_text()).collective_bytes.items()
    )
    return {
        "flops": {"model": tracer.counter.totals.flops, "xla": compiled.cost_analysis()["flops"]},
        "received": {"model": tracer.counter.totals.collective_bytes, "xla": received},
    }


if __name__ == "__main__":
    jax.default_backend = lambda: "gpu"  # The step then takes the form that it has on a GPU.
    for case in sys.argv[1:]:
        print(json.dumps({"case": case, **compare(*case.split())}))
