"""The tensor-parallel operators against the same model on whole arrays."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from submissions import sharding

from ..support import assert_close, python

pytestmark = pytest.mark.devices

SHARDS = math.gcd(jax.device_count(), 4)
MESH = sharding.make_mesh(model=SHARDS)
SPECS = {"x": P(), "up": P(None, "model"), "down": P("model"), "gain": P("model"), "out": P()}
SHAPES = {"x": (3, 8), "up": (8, 12), "down": (12, 8), "gain": (8,), "out": (8, 2)}


def draw(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in SHAPES.items()}


def whole_loss(v):
    y = jnp.tanh(v["x"] @ v["up"]) @ v["down"] + v["x"]
    return jnp.sum(jnp.sin(y * v["gain"][None]) @ v["out"])


def split_loss(v):
    hidden = jnp.tanh(sharding.copy_to_shards(v["x"], "model") @ v["up"])
    y = sharding.sum_shards(hidden @ v["down"], "model") + v["x"]
    y = sharding.gather_shards(sharding.take_shard(y, "model") * v["gain"][None], "model")
    return jnp.sum(jnp.sin(y) @ v["out"])


def mapped(function, out_specs=None, in_specs=SPECS, check_vma=True):
    specs = {"in_specs": (in_specs,), "out_specs": out_specs or P()}
    return jax.jit(jax.shard_map(function, mesh=MESH, check_vma=check_vma, **specs))


def gradient(placement, check_vma):
    if placement == "inside":
        return mapped(jax.grad(split_loss), SPECS, check_vma=check_vma)
    return jax.grad(mapped(split_loss, check_vma=check_vma))


@pytest.mark.parametrize("placement", ["inside", "outside"])
def test_gradients_equal_the_unsharded_models(placement):
    ours, reference = jax.jit(gradient(placement, True)), jax.jit(jax.grad(whole_loss))

    @settings(max_examples=10)
    @given(st.integers(0, 2**31))
    def compare(seed):
        assert_close(ours(draw(seed)), reference(draw(seed)), atol=1e-5)

    compare()


@pytest.mark.parametrize("placement", ["inside", "outside"])
def test_gradients_are_refused_without_check_vma(placement):
    with pytest.raises(ValueError, match="check_vma=True"):
        gradient(placement, False)(draw(0))


@pytest.mark.parametrize("check_vma", [True, False])
def test_the_forward_pass_is_right_either_way(check_vma):
    assert_close(mapped(split_loss, check_vma=check_vma)(draw(0)), whole_loss(draw(0)), atol=1e-5)


def test_a_mean_backward_averages_the_shards_gradients():
    def loss(v):
        x = sharding.copy_to_shards(v["x"], "model", mean=True)
        return sharding.sum_shards(jnp.sum(x @ v["up"]), "model")

    values = draw(1)
    expected = np.tile(values["up"].sum(1), (3, 1)) / SHARDS
    for grads in (mapped(jax.grad(loss), SPECS)(values), jax.grad(mapped(loss))(values)):
        assert_close(grads["x"], expected, atol=1e-5)
        assert_close(grads["up"], np.tile(values["x"].sum(0)[:, None], 12), atol=1e-5)


@pytest.mark.parametrize("check_vma, specs", [(True, None), (True, SPECS), (False, SPECS)])
@pytest.mark.parametrize("limit", [0.5, 100.0])
def test_norm_and_clipping_count_each_value_once(check_vma, specs, limit):
    def clip(v):
        clipped, _ = sharding.clip_by_global_norm(limit, specs).update(v, optax.EmptyState())
        return sharding.global_norm(v, specs), clipped

    values = draw(2)
    norm = np.linalg.norm(np.concatenate([x.ravel() for x in values.values()]))
    expected = norm, optax.clip_by_global_norm(limit).update(values, optax.EmptyState())[0]
    assert_close(mapped(clip, (P(), SPECS), check_vma=check_vma)(values), expected, rtol=1e-5)
    assert_close(clip(values), expected, rtol=1e-5)  # Outside a mesh.


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="Pass `specs`"):
        mapped(sharding.global_norm, check_vma=False)(draw(0))
    with pytest.raises(ValueError, match=r"inside `jax\.shard_map`"):
        sharding.sum_shards(jnp.ones(4), "model")
    with pytest.raises(ValueError, match="does not fit"):
        sharding.make_mesh(model=jax.device_count() + 1)
    if SHARDS > 1:
        with pytest.raises(ValueError, match="does not divide"):
            mapped(lambda v: sharding.take_shard(v["x"], "model", 0))(draw(0))


@pytest.mark.parametrize("explicit", [False, True])
def test_a_constraint_acts_in_a_mesh_and_nowhere_else(explicit):
    x = np.ones((8, 8), np.float32)
    assert sharding.constrain(x, P("model")) is x
    kinds = (jax.sharding.AxisType.Explicit,) * 2
    mesh = jax.sharding.Mesh(MESH.devices, MESH.axis_names, kinds) if explicit else MESH
    with (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(mesh):
        y = jax.jit(lambda x: sharding.constrain(x + 1, P(None, "model")))(x)
    assert y.addressable_data(0).shape == (8, 8 // SHARDS)
    assert_close(mapped(lambda x: sharding.constrain(x, P("model")), in_specs=P())(x), x)


@pytest.mark.parametrize("index, printed", [(0, "a-1\n"), (1, "")])
def test_only_the_first_process_prints(monkeypatch, capsys, index, printed):
    monkeypatch.setattr(jax, "process_index", lambda: index)
    sharding.print_first("a", 1, sep="-")
    assert capsys.readouterr().out == printed


@pytest.mark.skipif(jax.device_count() > 1, reason="this run has several devices already")
@pytest.mark.slow
@pytest.mark.once
def test_all_of_this_on_eight_devices():
    assert " passed" in python("-m", "pytest", "-q", __file__, devices=8)
