"""The size of a whole optimizer's state, and the mistakes that it can tell."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import serialization
from hypothesis import example, given, settings
from hypothesis import strategies as st

from submissions import optim

from ..support import assert_close
from .loops import OURS, Loop, drawn, make

sides = st.one_of(st.integers(2, 20), st.integers(21, 5000))


def size(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("name", ["sprint", "soap", "shampoo"])
@settings(max_examples=8)
@example([(4096, 8), (8, 4096)])
@example([(1025, 1025)])
@given(st.lists(st.tuples(sides, st.integers(16, 5000)), min_size=1, max_size=3))
def test_the_state_is_at_most_eight_times_the_weights_unless_it_is_small(name, shapes):
    params = {f"part_{n}": jax.ShapeDtypeStruct(shape, "f") for n, shape in enumerate(shapes)}
    found = size(jax.eval_shape(getattr(optim, name)(1000).init, params))
    assert found <= 8 * size(params) or found <= min(16 * size(params), 2**20 + 3 * size(params))


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("name", OURS)
def test_what_has_no_gradient_is_not_decayed(name, other_peoples_code):
    optimizer = make(name, weight_decay=1.0, roles={"stack": "hidden:sio"})
    params = {"table": np.ones((8, 8), "f"), "stack": np.ones((2, 8, 8), "f")}
    grads = {
        "table": 0 * params["table"],
        "stack": np.stack([np.zeros((8, 8), "f"), np.eye(8, dtype="f")]),
    }
    state = optimizer.update(grads, optimizer.init(params), params)[1]
    updates = optimizer.update(grads, state, params)[0]
    assert not updates["table"].any() and not updates["stack"][0].any()
    assert updates["stack"][1].all()


def test_a_state_of_other_parameters_is_refused():
    optimizer, params = make("sprint"), drawn(0)
    state = jax.eval_shape(optimizer.init, params)
    renamed = {name.replace("up", "zip"): layer for name, layer in params.items()}
    with pytest.raises(ValueError, match="only one of them has up/bias"):
        optimizer.update(renamed, state, renamed)
    with pytest.raises(ValueError, match="The state does not fit"):
        jax.eval_shape(make("sprint", max_preconditioner_dim=2).update, params, state, params)
    with pytest.raises(TypeError, match="add it to `static_args`"):
        optax.inject_hyperparams(optim.soap)(100, block_size=64).init(params)


def test_the_averages_of_several_sprints_are_joined():
    parts = {"slow": make("sprint"), "fast": make("sprint", learning_rate=0.1)}
    run = Loop(optax.multi_transform(parts, {"up": "slow", "down": "fast", "head": "fast"}))
    assert_close(optim.averaged_params(run.state, run.params), run.params)
    with pytest.raises(ValueError, match="holds 2 optimizers"):
        optim.applied_rate(run.state)
    with pytest.raises(ValueError, match="has two averages"):
        optim.averaged_params([run.state, run.state], run.params)


def test_a_learning_rate_that_is_changed_by_hand_ends_the_schedule_where_it_stands():
    optimizer = optax.inject_hyperparams(optim.muon)(10, 1.0, warmup_factor=0.0)
    params, rates = {"w": np.ones(2, "f")}, []
    state = optimizer.init(params)
    for step in range(8):
        state.hyperparams["learning_rate"] = jax.numpy.float32(1 if step < 5 else 0.1)
        state = optimizer.update(params, state, params)[1]
        rates.append(float(optim.applied_rate(state)))
    assert rates == pytest.approx([*(1 + np.cos(np.pi * np.arange(5) / 10)) / 2, *[0.05] * 3], 1e-5)


@pytest.mark.parametrize("keys", [{}, {"fine_tuning": False}])
def test_a_state_that_the_earlier_sprint_saved_is_refused(keys):
    """The release `0401450` saved it, for one 4 × 4 matrix. Its moments have another scale."""
    saved = Path(__file__).with_name("sprint_0401450.msgpack").read_bytes()
    optimizer, params = optim.sprint(100, **keys), {"w": np.eye(4, dtype="f")}
    fresh = optimizer.init(params)
    with pytest.raises(ValueError, match="keys do not match"):
        serialization.from_bytes(fresh, saved)
    as_pickled = fresh._replace(shared=serialization.msgpack_restore(saved)["shared"])
    with pytest.raises(ValueError, match="finish the run on that release"):
        optimizer.update(params, as_pickled, params)
