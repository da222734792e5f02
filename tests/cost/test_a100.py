"""XLA's GPU compiler on the real step, for four A100s. It needs the extra a100."""

import pytest

from algoperf_shim.cost import compiled, topology
from algoperf_shim.cost.facts import official_facts
from algoperf_shim.cost.memory import SPARE_BYTES, official_config
from algoperf_shim.cost.stand_in import StandIn, empty_batch
from algoperf_shim.runner.plan.loading import load_submission

from ..support import ROOT, python
from . import tied

OBSTACLE = topology.missing(needs_models=False)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(OBSTACLE), reason=str(OBSTACLE))]
DEPTH, BATCH = 8, 96
WEIGHT_BYTES = 4 * tied.WIDTH * (tied.VOCABULARY + 16 * tied.WIDTH * DEPTH)


def on_the_tied_model(name):
    config = official_config(
        load_submission(name), {}, tied.Tied(), tied.shapes(DEPTH), topology.mesh()
    )
    return compiled.programs_of(config, None, tied.batch(BATCH))


def test_sprint_fits_a_model_with_a_tied_embedding_that_crowds_the_card():
    """As one program with the table's gradient split, this step has a peak of 32.7 GB."""
    programs = compiled.in_own_process(on_the_tied_model, "sprint")
    held = 3 * WEIGHT_BYTES  # The weights, and a quarter of a state of under eight copies.
    peak = held + programs[compiled.GRADIENT].scratch_bytes
    assert 28e9 < peak < official_facts()["finewebedu_lm"].pool_bytes - SPARE_BYTES
    stalls = {name: program.contents.stalls for name, program in programs.items()}
    assert stalls == {compiled.GRADIENT: 0, compiled.UPDATE: 0, compiled.PERIODIC: 1}
    assert set(programs[compiled.GRADIENT].contents.collectives) == {"all-reduce"}


def at_the_shapes_of(name, workload):
    stand_in = StandIn(official_facts()[workload])
    config = official_config(
        load_submission(name), None, stand_in, stand_in.shapes, topology.mesh()
    )
    return compiled.programs_of(config, None, compiled.shapes_of(empty_batch(4)))


def test_blocks_that_the_devices_do_not_divide_are_only_gathered_once():
    """Sprint has 41 blocks on ogbg."""
    programs = compiled.in_own_process(at_the_shapes_of, "sprint", "ogbg")
    plain, periodic = (programs[name].contents for name in (compiled.UPDATE, compiled.PERIODIC))
    assert plain[:2] == periodic[:2] and set(plain.collectives) <= {"all-gather", "all-reduce"}
    assert sum(plain.collective_bytes.values()) < 1.5 * 14.2e6  # The weights, with their padding.


def test_a_users_file_does_not_change_what_is_found_to_be_installed():
    """Its import puts a stand-in in the place of `algoperf`."""
    code = f"""
from algoperf_shim.cost import topology
from algoperf_shim.runner.plan.loading import load_submission

print(topology.missing())
load_submission({str(ROOT / "examples" / "my_optimizer.py")!r})
print(topology.missing())
"""
    before, after = python("-c", code).splitlines()
    assert after == before
