"""Sprint spends on its tiles in proportion to what the model's own pass costs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from submissions import sprint
from submissions.core import Role, Settings, Submission
from submissions.core.resolving import first_settings
from submissions.optim import recipe

from ..support import Run, assert_close
from ..toy import Toy, make_batch


class Network(nn.Module):
    """It applies one square matrix so many times, in a scan or written out."""

    width: int
    turns: int = 1
    scanned: bool = False

    @nn.compact
    def __call__(self, x, update_batch_norm, keep):
        x = nn.Dense(self.width)(x)
        square = self.param("square", nn.initializers.lecun_normal(), (self.width,) * 2)
        turn = lambda x, _: (jnp.tanh(x @ square), None)  # noqa: E731
        x = jax.lax.scan(turn, x, length=self.turns, unroll=not self.scanned)[0]
        return nn.Dense(4, name="Dense_2")(x)


def workload_of(*sizes):
    workload = Toy(batch_norm=False)
    workload.model = Network(*sizes)
    return workload


def settings_of(workload, size, keys=None, algorithm=sprint.SUBMISSION):
    start = jax.eval_shape(workload.init_model_fn, jax.random.PRNGKey(0))
    return first_settings(algorithm, workload, keys, *start, make_batch(0, size))


@pytest.mark.parametrize("scanned", [False, True])
def test_the_count_is_the_compilers_and_has_every_turn_of_a_scan(scanned):
    counts = []

    class Counting(Settings):
        def keys_by_cost(self, horizon, roles, multiply_adds):
            counts.append(multiply_adds())
            return {}

    settings_of(workload_of(256, 5, scanned), 32, {}, Submission(Counting, print))
    model, x = Network(256, 5), np.zeros((32, 16), "f")
    weights = jax.eval_shape(lambda: model.init(jax.random.PRNGKey(0), x, False, 1))
    compiled = jax.jit(model.apply).lower(weights, x, False, 1).compile()
    assert counts == [pytest.approx(compiled.cost_analysis()["flops"] / 2, rel=0.01)]


@pytest.mark.parametrize(
    ("width", "size", "keys", "expected"),
    [
        (2048, 32768, {}, (512, 4)),  # As on the official workloads.
        (2048, 480, {}, (288, 6)),  # The tiles are 256 × 128, and 16 × 192 / 480 is 6.4.
        (2048, 8, {}, (96, 12)),
        (64, 8, {}, (512, 4)),  # So small a model has cheap tiles anyway.
        (2048, 480, {"max_preconditioner_dim": 512}, (512, 9)),  # Padding limits them to 256.
        (2048, 8, {"precondition_frequency": 2}, (96, 2)),
    ],
)
def test_a_model_that_uses_its_weights_less_gets_smaller_and_staler_tiles(
    width, size, keys, expected
):
    found = settings_of(workload_of(width), size, keys)
    assert (found.max_preconditioner_dim, found.precondition_frequency) == expected


@given(
    st.lists(st.tuples(st.integers(0, 3000), st.integers(1, 3000)), max_size=4),
    st.integers(1, 10**6),
    st.floats(0, 1e15),
)
def test_the_rule_stays_within_its_bounds(shapes, horizon, multiply_adds):
    roles = [Role("hidden", shape, "io") for shape in shapes]
    side, interval = recipe.for_cost(horizon, roles, multiply_adds).values()
    fresh = recipe.for_horizon(horizon).precondition_frequency
    assert 96 <= side <= 512 and fresh <= interval <= 3 * fresh


def test_a_trial_keeps_the_tiles_of_its_first_batch(caplog):
    workload = workload_of(512)
    spelled = Run("sprint", {"max_preconditioner_dim": 96, "precondition_frequency": 12}, workload)
    ruled = Run("sprint", {}, workload).prepare_for_eval().train(2).resumed().train(1)
    assert_close(ruled.params, spelled.train(3).params)
    assert "keeps the settings" not in caplog.text
