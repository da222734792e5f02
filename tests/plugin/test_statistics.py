"""The running averages that evaluated weights get afresh."""

import jax
import jax.numpy as jnp
import numpy as np

from submissions import nadamw
from submissions.core import StepConfig
from submissions.core.features.batches import statistics_of
from submissions.core.features.evaluation import add_statistics

from ..any_model.plain import Plain


def renewed(old, of_batch, momentum):
    class Averaging(Plain):
        def model_fn(self, params, batch, model_state, mode, rng, update_batch_norm):
            new = {k: momentum * x + (1 - momentum) * of_batch[k] for k, x in model_state.items()}
            return batch["inputs"], new

    params, batch = {"w": jnp.ones(2)}, {"inputs": jnp.ones(2), "targets": jnp.ones(2)}
    config = StepConfig.create(nadamw.SUBMISSION, Averaging(params, None), params, {})
    return jax.jit(add_statistics)(config, params, old, batch, jax.random.PRNGKey(0), 0.0)[0]


def test_negative_entries_stay_whatever_the_name():
    of_batch = {name: np.array([[1, -0.9], [-0.9, 1]], "f") for name in ("covariance", "log_var")}
    found = renewed(dict.fromkeys(of_batch, np.eye(2, dtype="f")), of_batch, 0.9)
    for name, expected in of_batch.items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5)


def test_rounding_never_makes_a_variance_negative():
    old = {"var": np.random.default_rng(0).lognormal(0, 3, 10_000).astype("f")}
    for momentum in (0.1, 0.9, 0.99, 0.999):
        assert renewed(old, {"var": np.zeros(10_000, "f")}, momentum)["var"].min() == 0


def test_a_statistic_is_a_float_with_a_whole_word_for_a_name():
    state = dict.fromkeys(["mean", "running_var", "movingVariance", "variables", "invariant"], 0.5)
    found = statistics_of(state | {"mean_count": np.int32(3)})
    assert set(found) == {"['mean']", "['running_var']", "['movingVariance']"}
