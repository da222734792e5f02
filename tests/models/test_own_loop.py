import pytest

from ..support import python
from . import nets


@pytest.mark.slow
def test_the_nnx_loop_learns_the_digits():
    nets.nnx_or_skip()
    pytest.importorskip("flax", minversion="0.11")
    assert float(python("examples/nnx_loop.py").split()[-1]) > 0.95
