"""Several devices give what one does. Run as a module, it saves each submission's weights."""

import sys

import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from algoperf_shim.runner.submission import builtin_names

from ..support import Run, python

CASES = {name: (name, {}, 1e-5) for name in builtin_names()} | {
    "muon in float32": ("muon", {"newton_schulz_dtype": "float32"}, 1e-5),
    # A sum in another order flips roundings to bfloat16, each worth 0.4% of a step.
    "muon": ("muon", {}, 5e-4),
    "shampoo": ("shampoo", {"precondition_frequency": 5}, 1e-5),
    # Where the first gradient has no rank, rounding chooses the basis. The bound is one step.
    "soap": ("soap", {"precondition_frequency": 5, "max_preconditioner_dim": 16}, 1.7e-3),
}


@pytest.mark.slow
def test_four_devices_equal_one(tmp_path):
    for devices in (1, 4):
        python("-m", __name__, tmp_path / f"{devices}.npz", devices=devices)
    one, four = np.load(tmp_path / "1.npz"), np.load(tmp_path / "4.npz")
    gaps = {case: np.abs(four[case] - one[case]).max() for case in CASES}
    print({case: f"{gap:.0e}" for case, gap in gaps.items()})
    assert {case: gap for case, gap in gaps.items() if not gap < CASES[case][2]} == {}


if __name__ == "__main__":
    weights = {}
    for case, (name, keys, _) in CASES.items():
        run = Run(name, {"dropout_rate": 0.1, **keys}).train(20).prepare_for_eval()
        weights[case] = ravel_pytree(run.snapshot()[1:])[0]
    np.savez(sys.argv[1], **weights)
