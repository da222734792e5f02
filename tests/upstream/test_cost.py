"""`cost` with the real compiler on the official models."""

import pytest

from algoperf_shim.cost import topology

from ..support import ROOT, read_csv

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(topology.missing()), reason=str(topology.missing())),
]


@pytest.mark.parametrize(
    "submission", ["sprint", ROOT / "examples" / "my_optimizer.py"], ids=["ours", "own"]
)
def test_the_quick_answer_is_near_the_compilers(shim, submission):
    shim("cost", submission, "--workloads=criteo1tb", "--compile", "--output_dir=out")
    (row,), programs = read_csv("out/cost.csv"), read_csv("out/programs.csv")
    assert row["compiled"] == "True" and len(programs) == (3 if submission == "sprint" else 2)
    assert float(row["training_gb"]) == max(float(program["peak_gb"]) for program in programs)
    assert 0.97 < float(row["quick_training_gb"]) / float(row["training_gb"]) < 1.15
