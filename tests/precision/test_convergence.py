import functools

import pytest

from benchmarks.convergence import mnist_accuracy, shakespeare_loss
from benchmarks.precision import SETTINGS

pytestmark = [pytest.mark.slow, pytest.mark.once, pytest.mark.optimized]


def by_mode(measure, data_dir):
    results = {name: measure(keys, data_dir) for name, keys in SETTINGS.items()}
    return results.pop("float32"), results


def test_mnist_accuracy_is_within_half_a_percent(data_dir):
    exact, low = by_mode(mnist_accuracy, data_dir)
    assert exact > 0.97
    assert all(accuracy > 0.995 * exact for accuracy in low.values()), (exact, low)


def test_shakespeare_ends_close_to_float32_but_not_at_it(data_dir):
    exact, low = by_mode(functools.partial(shakespeare_loss, fraction=0.25), data_dir)
    for name, loss in low.items():
        assert 0 < abs(loss / exact - 1) < (0.03 if "fp8" in name else 0.01), name
