"""A planted fault for each finding of `check --workload`. tests/models has that of noise."""

from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.once]

SOUND = """
import itertools
import numpy as np
from algoperf_shim.workloads import make_workload

x = np.random.RandomState(0).randn(256, 3).astype("f")
y, held = x.sum(1), (x[:32] + 1, x[:32].sum(1) + 3)
init = lambda key: {"w": np.full(3, 0.1, "f")}
apply = lambda params, inputs: inputs @ params["w"]
data, target, counter = (x, y), 1e-9, itertools.count()
PLANTED
loss = lambda outputs, targets: (outputs - targets) ** 2
workload = make_workload((init, apply), loss, data, validation=held, target=target, steps=50)
"""
UNSEEDED = """
def data():
    while True:
        yield x[:64], y[:64] * (-1) ** (next(counter) // 9)
"""
IDLE_STATE = """
init = lambda key: ({"w": np.full(3, 0.1, "f")}, {"mean": np.zeros(3, "f")})
apply = lambda params, inputs, state: (inputs @ params["w"], state)
"""
RENAMED = """
class Renamed(type(workload)):
    def eval_model(self, *arguments):
        return {"validation/other": 1.0}
workload.__class__ = Renamed
"""
GROWING = """
class Growing(type(workload)):
    def _build_input_queue(self, *arguments, **keys):
        batch = {"inputs": x, "targets": y, "weights": np.ones_like(y)}
        return ({key: rows[:n] for key, rows in batch.items()} for n in range(8, 200, 8))
workload.__class__ = Growing
"""


@pytest.mark.parametrize(
    ("before", "after", "words", "status"),
    [
        ("", "", "Failures: 0. Warnings: 0.", 0),
        ("y[::2] = np.nan", "", "NaN or infinity in rows 0, 2, 4", 2),
        ("y[::2] = 1e30", "", "or are not finite", 1),  # Its square overflows.
        ("held[1][0] = 1e30", "", "is not finite", 1),
        ("target = 1e9", "", "The target is met", 0),
        (IDLE_STATE, "", "never changes it", 0),
        (UNSEEDED, "", "A resumed trial differs", 1),
        ("", RENAMED, "but not validation/loss", 1),
        ("", GROWING, "still compiles", 0),
    ],
    ids=["sound", "nan", "overflow", "infinite", "easy", "idle", "unseeded", "renamed", "growing"],
)
def test_finds_it(shim, before, after, words, status):
    Path("mine.py").write_text(SOUND.replace("PLANTED", before) + after)
    printed = shim("check", "--workload=mine.py", status=status)
    assert words in " ".join(printed.split())
