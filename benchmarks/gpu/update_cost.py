"""Part 2: times an update at the official shapes, as `algoperf-shim cost --measure` does."""

import dataclasses
import functools
from collections.abc import Sequence

from algoperf_shim.cost.estimate import estimate
from algoperf_shim.cost.facts import Facts, official_facts
from algoperf_shim.cost.timing import measure
from algoperf_shim.runner.plan.loading import load_submission

from .programs import as_on_accelerator
from .progress import PROBLEM, Part, Row

SUBMISSIONS = ("nadamw", "muon", "soap", "kl_soap", "sprint")


def part(submissions: Sequence[str], *, tiny: bool) -> Part:
    """Returns part 2, with a case for each submission and official workload."""
    workloads = official_facts()
    if tiny:
        one_layer = {"layer/kernel": ["WEIGHT", 32, 32]}
        workloads = {"one layer": dataclasses.replace(workloads["wmt"], parameters=one_layer)}
    cases = {
        f"{name} on {workload}": functools.partial(_time_update, name, facts)
        for workload, facts in workloads.items()
        for name in submissions
    }
    return Part(title="2. The cost of an update", cases=cases)


def _time_update(name: str, facts: Facts) -> list[Row]:
    submission = load_submission(name)
    estimated = estimate(submission, configuration=None, facts=facts)
    with as_on_accelerator():
        measured = measure(submission, configuration=None, found=estimated)
    if measured is None:
        return [{PROBLEM: "it does not fit into memory"}]
    row = {
        "Update here, ms": 1e3 * measured.seconds,
        "NAdamW's here, ms": 1e3 * measured.baseline_seconds,
        "Estimate for four A100s, ms": 1e3 * estimated.update.totals.seconds,
        "Official step, ms": 1e3 * facts.step_seconds,
        "Estimated step over NAdamW's": 1 + estimated.added_fraction,
    }
    return [row]
