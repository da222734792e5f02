"""Parameters that are not float32, or that hold nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from submissions import optim

from ..support import Run, assert_close
from .plain import Plain

RNG = np.random.default_rng(0)
BATCH = {"inputs": RNG.normal(size=(16, 8)).astype("f"), "targets": np.zeros((16, 4), "f")}
HALVES = ["bfloat16", "float16"]


def linear(dtype, **more):
    params = {"w": jnp.ones((8, 4), dtype), "bias": jnp.ones((), "f"), **more}
    return Plain(params, lambda p, x: (x @ p["w"].astype("f")) + p["bias"])


def run_of(name, keys, workload):
    return Run(name, {"warmup_steps": 0, **keys}, workload, lambda _: BATCH)


@pytest.mark.parametrize(
    ("dtype", "name", "keys"),
    [
        ("bfloat16", "nadamw", {"grad_accumulation_steps": 2, "weight_average": "ema"}),
        ("float16", "schedule_free", {}),
        pytest.param("bfloat16", "sam", {}, marks=pytest.mark.slow),
        pytest.param("float16", "sprint", {}, marks=pytest.mark.slow),
    ],
)
def test_updates_too_small_for_half_precision_add_up(dtype, name, keys):
    """A step of 1e-4 is under half the spacing of either type at 1."""
    keys = {"learning_rate": 1e-4, "schedule": "constant", **keys}
    half, full = (run_of(name, keys, linear(d)).train(60) for d in (dtype, "float32"))
    assert {x.dtype.name for x in jax.tree.leaves(half.state["optimizer"])} <= {"float32", "int32"}
    exact = half.params["w"].astype("f") + half.state["remainder"]["w"]
    moved = np.linalg.norm(full.params["w"] - 1)
    assert np.linalg.norm(exact - full.params["w"]) < 0.05 * moved
    assert half.params["w"].dtype == dtype and np.any(half.params["w"] != 1)

    resumed = half.prepare_for_eval().resumed()
    assert half.params["w"].dtype == dtype
    assert_close(resumed.train(2).snapshot()[1], half.train(2).snapshot()[1])


@pytest.mark.parametrize("dtype", HALVES)
def test_they_add_up_in_a_plain_loop_too(dtype):
    optimizer = optim.with_float32_weights(optax.sgd(1e-4))

    def step(_, carry):
        updates, state = optimizer.update(jnp.ones(3, dtype), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    start = jnp.ones(3, dtype)
    params, _ = jax.lax.fori_loop(0, 2500, step, (start, optimizer.init(start)))
    assert params.dtype == dtype and params.tolist() == [0.75] * 3


TRANSFORMATIONS = [name for name in optim.__all__ if name.startswith("scale_by_")]


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_every_transformation_keeps_float32_state(name):
    required = {"scale_by_graft": (0.9, 0.99, 1e-8, False, "adam"), "scale_by_hyperball": (0.01,)}
    optimizer = getattr(optim, name)(*required.get(name, ()))
    params = [jax.ShapeDtypeStruct((4, 6), dtype) for dtype in HALVES]
    state = jax.eval_shape(optimizer.init, params)
    updates, state = jax.eval_shape(optimizer.update, params, state, params)
    assert [u.dtype.name for u in updates] == HALVES
    assert {x.dtype.name for x in jax.tree.leaves(state)} <= {"float32", "int32", "bool"}


def test_complex_parameters_are_refused_by_name():
    with pytest.raises(TypeError, match=r"\['phase'\] is complex64.* two parameters"):
        run_of("nadamw", {}, linear("f", phase=jnp.ones(2, "complex64")))
    with pytest.raises(TypeError, match=r"\['phase'\] is complex64"):
        optim.sprint(10).init({"phase": jnp.ones(2, "complex64")})


def test_nadam_squares_the_modulus_of_a_complex_gradient(other_peoples_code):
    grads = jnp.array([3 + 4j, 1j])
    ours, theirs = optim.scale_by_nadam(), optax.scale_by_adam()
    direction, expected = (x.update(grads, x.init(grads))[0] for x in (ours, theirs))
    assert_close(direction / abs(direction), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sprint", "muon", "shampoo", "soap", "kl_soap", "normuon", "lamb", "adafactor"]
)
@pytest.mark.once
def test_x64_and_an_empty_leaf_change_nothing(name, other_peoples_code):
    keys = {"newton_schulz_dtype": "float32"} if name == "muon" else {}
    expected = run_of(name, keys, linear("float32")).train(1).params["w"]
    jax.config.update("jax_enable_x64", True)
    try:
        workload = linear("float64", empty=jnp.ones((0, 4)), single=jnp.ones((4, 4), "f"))
        run = run_of(name, keys, workload).train(1)
        assert run.params["w"].dtype == "float64" and run.params["single"].dtype == "float32"
        assert_close(np.asarray(run.params["w"]), np.asarray(expected), atol=2e-4)
        assert run.train(2).prepare_for_eval().state["skipped"] == 0
    finally:
        jax.config.update("jax_enable_x64", False)
