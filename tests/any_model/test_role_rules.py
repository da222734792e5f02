"""Roles of stacks, nested heads and plain containers; their overrides; and decay by role."""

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
    "a nested head, and a table called weight": {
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
def test_a_plain_fold_that_would_scramble_a_leaf_is_refused(axes):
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
        ("sprint", {"adaptive_rate": False, "adaptive_decay": False}, [1, 1, 0.9]),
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
        ("head", "must map paths to roles"),
    ],
)
def test_a_wrong_override_is_refused(roles, message):
    with pytest.raises(HyperparameterError, match=message):
        Run("muon", {"roles": roles}, at_rest())


def test_the_key_beats_the_workloads_own_roles():
    workload = at_rest()
    workload.roles = {"head/kernel": "vector", "scale": "embedding"}
    config = Run("momentum", {"roles": {"head/*": "hidden"}}, workload).rest.config
    assert [role.kind for role in config.roles] == ["embedding", "bias", "hidden"]
