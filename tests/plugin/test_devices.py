"""Several devices give what one does. Run as a module, it saves each submission's weights."""

import sys

import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from algoperf_shim.runner.submission import builtin_names

from ..support import Run, python


@pytest.mark.slow
def test_four_devices_equal_one(tmp_path):
    for devices in (1, 4):
        python("-m", __name__, tmp_path / f"{devices}.npz", devices=devices)
    one, four = np.load(tmp_path / "1.npz"), np.load(tmp_path / "4.npz")
    for name in builtin_names():
        print(f"{name}: {np.abs(four[name] - one[name]).max():.1e}")
        np.testing.assert_allclose(four[name], one[name], atol=1e-5, err_msg=name)


def keys(name):
    refreshes = {"precondition_frequency": 5} if name in ("shampoo", "soap") else {}
    return {"dropout_rate": 0.1, **refreshes}


if __name__ == "__main__":
    runs = {n: Run(n, keys(n)).train(20).prepare_for_eval() for n in builtin_names()}
    np.savez(sys.argv[1], **{n: ravel_pytree(run.snapshot()[1:])[0] for n, run in runs.items()})
