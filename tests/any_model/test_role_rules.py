"""Roles of stacks, nested heads and plain containers; their overrides; and decay by role."""

import json
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import unflatten_dict
from hypothesis import given
from hypothesis import strategies as st

from submissions import optim
from submissions.core import HyperparameterError
from submissions.optim.paths import named_leaves

from ..support import Run
from .plain import Plain

# A shape, and then the role that a reader of the model would give it.
MODELS = {
    "a nested head, and an embedding called weight": {
        "embed_tokens/weight": ((500, 16), "embedding"),
        "decoder/mlp/kernel": ((16, 16), "hidden:io"),
        "decoder/lm_head/kernel": ((16, 500), "head"),
    },
    "experts": {
        "moe/experts/wi": ((4, 16, 32), "hidden:sio"),
        "moe/experts/wo": ((4, 32, 16), "hidden:sio"),
        "moe/router/kernel": ((16, 4), "hidden:io"),
    },
    "scanned experts": {
        "layers/norm/scale": ((3, 16), "norm"),
        "layers/experts/w": ((3, 4, 16, 32), "hidden:ssio"),
        "layers/Dense_0/kernel": ((3, 16, 4), "hidden:sio"),
        "head/kernel": ((16, 10), "head"),
    },
    "scanned convolutions": {
        "body/Conv_0/kernel": ((5, 3, 3, 8, 8), "hidden:siiio"),
        "body/Conv_0/bias": ((5, 8), "bias"),
        "Dense_0/kernel": ((8, 10), "head"),
    },
    "numbered letters": {
        "w1": ((8, 32), "hidden:io"),
        "b1": ((32,), "bias"),
        "w2": ((32, 10), "head"),
        "b2": ((10,), "bias"),
    },
    "the fan-out first": {
        "fc1/weight": ((32, 8), "hidden:oi"),
        "fc1/bias": ((32,), "bias"),
        "fc2/weight": ((32, 32), "hidden:oi"),
        "fc3/weight": ((10, 32), "head"),
    },
    "layers on the second axis": {
        "decoder/layers/mlp/wi_0/kernel": ((32, 3, 96), "hidden:iso"),
        "decoder/layers/mlp/wo/kernel": ((96, 3, 32), "hidden:iso"),
        "decoder/layers/moe/wi": ((4, 3, 32, 64), "hidden:ssio"),
        "decoder/layers/pre_norm/scale": ((32, 3), "norm"),
        "decoder/layers/attention/query/kernel": ((32, 3, 4, 8), "hidden:isoo"),
        "decoder/layers/attention/out/kernel": ((4, 3, 8, 32), "hidden:isio"),
        "decoder/logits_dense/kernel": ((32, 100), "head"),
    },
    "as many heads as each has entries": {
        "attention/query/kernel": ((16, 4, 4), "hidden:ioo"),
        "attention/query/bias": ((4, 4), "bias"),
    },
    "PyTorch's convolutions": {
        "conv1.weight": ((16, 3, 7, 7), "hidden:oiii"),
        "layer1.0.downsample.0.weight": ((32, 16, 1, 1), "hidden:oiii"),
        "layer1.0.dw.weight": ((32, 1, 3, 3), "depthwise"),
        "layer1.0.bn1.weight": ((32,), "norm"),
        "volume.conv.weight": ((8, 4, 3, 3, 3), "hidden:oiiii"),
        "audio.conv.weight": ((8, 4, 5), "hidden:oii"),
        "fc.weight": ((10, 32), "head"),
    },
    "PyTorch's decoder, without biases": {
        "model.embed_tokens.weight": ((150_000, 16), "embedding"),
        "model.layers.0.mlp.up_proj.weight": ((64, 16), "hidden:oi"),
        "lm_head.weight": ((150_000, 16), "head"),
    },
    "GPT-2's, whose biases show the fan-in first": {
        "h.0.attn.c_attn.weight": ((16, 48), "hidden:io"),
        "h.0.attn.c_attn.bias": ((48,), "bias"),
        "h.0.attn.c_proj.weight": ((16, 16), "hidden:io"),
    },
    "state spaces": {
        "mixer/A_log": ((32, 16), "vector"),
        "mixer/log_A_real": ((32, 16), "vector"),
        "mixer/Lambda_im": ((32, 16), "vector"),
        "mixer/time_decay": ((4, 8), "vector"),
        "mixer/x_proj/kernel": ((32, 16), "hidden:io"),
    },
    "transposed convolutions, whose biases show their outputs": {
        "ConvTranspose_0/kernel": ((4, 4, 8, 16), "hidden:iioi"),
        "ConvTranspose_0/bias": ((8,), "bias"),
        "ConvTranspose_1/kernel": ((4, 4, 16, 8), "hidden:iiio"),
        "ConvTranspose_1/bias": ((8,), "bias"),
        "conv1_d_transpose/w": ((5, 8, 16), "hidden:ioi"),
        "conv1_d_transpose/b": ((8,), "bias"),
        "up.weight": ((16, 8, 2, 2), "hidden:ioii"),
        "up.bias": ((8,), "bias"),
    },
    "a bias of the window's size": {
        "ConvTranspose_0/kernel": ((4, 4, 4, 16), "hidden:iioi"),
        "ConvTranspose_0/bias": ((4,), "bias"),
        "mix/kernel": ((16, 16), "hidden:io"),
    },
    "an empty leaf": {"w": ((0, 8), "vector")},
}


def shapes(model):
    return unflatten_dict({p: jax.ShapeDtypeStruct(s, "f") for p, (s, _) in model.items()}, "/")


def described(roles):
    return {
        path: f"hidden:{role.axes}" if role.fold else role.kind
        for path, role in ((leaf.path, leaf.value) for leaf in named_leaves(roles))
    }


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_roles(model):
    assert described(optim.find_roles(shapes(model))) == {p: r for p, (_, r) in model.items()}


@pytest.mark.parametrize(("bias", "axes"), [((5, 7), "ioo"), ((7,), "iio")])
def test_a_heads_bias_shows_its_fan_out(bias, axes):
    params = shapes({"head/kernel": ((16, 5, 7), None), "head/bias": (bias, None)})
    assert optim.find_roles(params)["head"]["kernel"].spelled == f"head:{axes}"


@pytest.mark.parametrize(
    "model",
    [{"mix/w": (4, 16, 8)}, {"layers/wi/kernel": (32, 3, 96)}, {"attn/kv_einsum/w": (2, 4, 16, 8)}],
)
def test_axes_that_nothing_tells_apart_are_refused_with_an_override_that_works(model):
    params = shapes({path: (shape, None) for path, shape in model.items()})
    with pytest.raises(ValueError, match="don't tell which axes") as refusal:
        optim.muon(10).init(params)
    override = json.loads(re.search("roles=({.*})", str(refusal.value))[1])
    assert described(optim.find_roles(params, override)) == override


@pytest.mark.parametrize(
    ("names", "shape", "expected"),
    [
        (("embed", "layers", "mlp"), (8, 8, 8), "hidden:iso"),
        (("layers", "heads", "kv", "embed"), (8, 2, 4, 8), "hidden:siio"),
        (("exp", "layers", "embed", "mlp"), (2, 3, 8, 8), "hidden:ssio"),
        (("vocab", "embed"), (8, 8), "embedding"),
        (("expert", None), (8, 8), "hidden:io"),  # That one is an axis of the mesh.
    ],
)
def test_flaxs_names_for_the_axes_decide(names, shape, expected):
    params = {"w": nn.Partitioned(jax.ShapeDtypeStruct(shape, "f"), names)}
    assert described(optim.find_roles(params)) == {"w": expected}


def test_the_last_trained_layer_is_no_head_if_a_later_one_is_masked():
    params = {f"Dense_{n}": {"kernel": np.ones((8, 8))} for n in range(2)}
    params["Dense_2"] = {"kernel": optax.MaskedNode()}
    assert set(described(optim.find_roles(params, {"Dense_2/*": "head"})).values()) == {"hidden:io"}


@pytest.mark.parametrize(("axes", "axis", "count"), [("i3o", 1, 3), ("2io", 0, 2)])
def test_a_fused_matrix_gets_the_update_of_its_parts(axes, axis, count):
    def update(grads, **keys):
        muon = optim.muon(10, warmup_factor=0, dtype="float32", **keys)
        return muon.update(grads, muon.init(grads), grads)[0]

    fused = np.random.default_rng(0).normal(size=(8, 12)).astype("f")
    parts = update({f"p{n}": part for n, part in enumerate(np.split(fused, count, axis))})
    found = update({"qkv": fused}, roles={"qkv": f"hidden:{axes}"})["qkv"]
    np.testing.assert_allclose(found, np.concatenate([*parts.values()], axis), atol=1e-7)


def test_a_list_of_pairs_ends_in_its_head():
    params = [(np.ones((8, 32)), np.ones(32)), (np.ones((32, 10)), np.ones(10))]
    kinds = [role.kind for role in jax.tree.leaves(optim.find_roles(params))]
    assert kinds == ["hidden", "vector", "head", "vector"]


def test_overrides_match_by_wildcard_and_by_suffix_and_the_last_wins():
    overrides = {"moe/*": "embedding", "wo": "Hidden : iio", "/moe/router/kernel": "vector"}
    assert described(optim.find_roles(shapes(MODELS["experts"]), overrides)) == {
        "moe/experts/wi": "embedding",
        "moe/experts/wo": "hidden:iio",
        "moe/router/kernel": "vector",
    }


@given(st.permutations("ssiioo").map(lambda axes: "".join(axes[:4])), st.integers(0, 99))
@pytest.mark.slow
@pytest.mark.once
def test_each_slice_of_a_stack_is_a_matrix_of_its_own(axes, seed):
    if not {"i", "o"} <= set(axes):
        return
    leaf = np.random.default_rng(seed).normal(size=(2, 3, 4, 5)).astype("f")
    folds = optim.find_roles({"w": leaf}, {"w": f"hidden:{axes}"})
    centre = optax.stateless_with_tree_map(lambda m, _: m - m.mean(0, keepdims=True))
    optimizer = optim.on_matrices(centre, optax.identity(), folds)
    updates, _ = optimizer.update({"w": leaf}, optimizer.init({"w": leaf}))
    fan_in = tuple(axis for axis, letter in enumerate(axes) if letter == "i")
    np.testing.assert_allclose(updates["w"], leaf - leaf.mean(fan_in, keepdims=True), atol=1e-5)


@pytest.mark.parametrize("axes", ["oi", "soi", "sio"])
def test_a_plain_reshape_that_would_scramble_a_leaf_is_refused(axes):
    params = {"w": np.zeros((2, 3, 5)[-len(axes) :], "f")}
    folds = {"w": optim.find_roles(params, {"w": f"hidden:{axes}"})["w"].fold}
    with pytest.raises(ValueError, match="Give its `Role`"):
        optim.on_matrices(optax.identity(), optax.identity(), folds).init(params)


def at_rest():
    """No parameter has a gradient, so only the decay moves any."""
    params = unflatten_dict(
        {
            "attention/query/bias": np.ones((4, 8), "f"),
            "LayerNorm_0/scale": np.ones((3, 8), "f"),
            "head/kernel": np.ones((8, 4), "f"),
        },
        "/",
    )
    return Plain(params, lambda params, x: jnp.sum(x))


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("sprint", {"weight_decay_mask": "by_role"}, [1, 1, 1]),  # It is frozen.
        ("momentum", {"weight_decay_mask": "by_role"}, [1, 1, 0.9]),
        ("momentum", {"weight_decay_mask": "matrices"}, [0.9, 0.9, 0.9]),
        ("momentum", {"weight_decay_mask": "by_role", "roles": {"bias": "hidden"}}, [1, 0.9, 0.9]),
    ],
)
def test_what_is_decayed(name, keys, expected):
    keys = {"learning_rate": 0.1, "weight_decay": 1, "warmup_steps": 0, **keys}
    run = Run(name, keys, at_rest()).step({"inputs": np.zeros(4, "f"), "targets": np.zeros(4, "f")})
    assert [float(p.mean()) for p in jax.tree.leaves(run.params)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"haed/kernel": "hidden"}, "no parameter has the path .* nearest is 'head/kernel'"),
        ({"head/kernel": "matrix"}, "'matrix' is no role. The roles are hidden,"),
        ({"head/kernel": "hidden:sio"}, r"head/kernel has the shape \(8, 4\)"),
        ({"head/kernel": "hidden:ii"}, "at least one i and one o"),
        ({"head/kernel": "hidden:i3o"}, "the parts of 'hidden:i3o' do not divide"),
        ("head", "must map paths to roles"),
    ],
)
def test_a_wrong_override_is_refused(roles, message):
    with pytest.raises(HyperparameterError, match=message):
        Run("muon", {"roles": roles}, at_rest())


def test_the_hyperparameter_beats_the_workloads_own_roles():
    workload = at_rest()
    workload.roles = {"head/kernel": "vector", "scale": "embedding"}
    config = Run("momentum", {"roles": {"head/*": "hidden"}}, workload).rest.config
    assert [role.kind for role in config.roles] == ["embedding", "bias", "hidden"]


def test_muon_takes_the_number_of_newton_schulz_steps():
    grads = {"mix": np.random.default_rng(0).normal(size=(8, 12)).astype("f")}
    keys = {"warmup_factor": 0, "dtype": "float32", "scaling": "spectral"}
    muon = optim.muon(10, 1.0, 0.0, newton_schulz_steps=2, **keys)
    update = muon.update(grads, muon.init(grads), grads)[0]["mix"]
    expected = -optim.orthogonalize(grads["mix"], steps=2) * np.sqrt(12 / 8)
    np.testing.assert_allclose(update, expected, atol=1e-5)
