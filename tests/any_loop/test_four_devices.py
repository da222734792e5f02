import jax
import pytest

from ..support import python


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.skipif(jax.device_count() == 4, reason="this run has four devices already")
def test_the_contract_holds():
    flags = "-q", "-p", "no:cacheprovider", "tests/any_loop/test_contract.py"
    assert "skipped" not in python("-m", "pytest", *flags, devices=4)
