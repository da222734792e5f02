import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from submissions import precision
from submissions.precision import Policy, autocast, explain

from ..lowered import flops_by_type, low_share
from ..support import assert_close

pytestmark = pytest.mark.devices

TYPES = {
    "bfloat16": (ml_dtypes.bfloat16, ml_dtypes.bfloat16),
    "float16": (np.float16, np.float16),
    "fp8_e4m3": (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fn),
    "fp8_hybrid": (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


W, X = normal(16, 16) / 4, normal(32, 16)


def rounded(x, dtype):
    """For fp8, it is scaled so that its amax is the format's largest value."""
    unit = (
        np.abs(x).max() / float(ml_dtypes.finfo(dtype).max) if np.dtype(dtype).itemsize == 1 else 1
    )
    return (x / unit).astype(dtype).astype(np.float64) * unit


def error(actual, expected):
    a, b = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (actual, expected))
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def with_gradients(fn):
    @jax.jit
    def both(args, cotangent):
        result, backward = jax.vjp(fn, *args)
        return result, *backward(cotangent)

    return both


@pytest.mark.parametrize("mode", TYPES)
def test_both_passes_round_as_numpy_does(mode):
    operands = (X, W, normal(32, 16, seed=1))
    if "fp8" in mode:  # Some XLA versions round by way of float16; scaled, these are exact in it.
        operands = [(3.5 * a / abs(a).max()).astype(np.float16).astype("f") for a in operands]
    forward, backward = TYPES[mode]
    low = map(rounded, operands, (forward, forward, backward))

    def products(x, w, g):
        return x @ w, g @ w.T, x.T @ g

    got = with_gradients(autocast(jnp.dot, mode))(operands[:2], operands[2])
    for actual, expected, exact in zip(got, products(*low), products(*operands), strict=True):
        assert actual.dtype == np.float32
        assert error(actual, expected) < 1e-6 < 1e-4 < error(actual, exact)


@pytest.mark.parametrize("mode", ["bfloat16", "float16"])
@pytest.mark.parametrize(("groups", "stride", "dilation"), [(1, 2, 1), (4, 1, 1), (1, 1, 2)])
def test_convolutions(mode, groups, stride, dilation):
    def conv(w, x):
        return lax.conv_general_dilated(
            x, w, (stride,), [(1, 1)], (dilation,), feature_group_count=groups
        )

    args = (normal(8, 4 // groups, 3), normal(8, 4, 9))
    g = normal(*conv(*args).shape, seed=1)
    low = jax.tree.map(lambda x: rounded(x, TYPES[mode][0]).astype("f"), (args, g))
    converted = with_gradients(autocast(conv, mode))
    assert (
        error(converted(args, g), with_gradients(conv)(*low))
        < ml_dtypes.finfo(TYPES[mode][0]).eps / 2
    )
    assert error(converted(args, g), with_gradients(conv)(args, g)) > 1e-4
    assert low_share(flops_by_type(converted.trace(args, g))) == 1


@settings(max_examples=15)
@given(st.data())
def test_any_einsum_of_small_integers_is_exact(data):
    groups = [
        letters[: data.draw(st.integers(low, 2))]
        for letters, low in (("ab", 0), ("cd", 1), ("ef", 0), ("gh", 0))
    ]
    batch, summed, left, right = groups
    sizes = {letter: data.draw(st.integers(1, 3)) for letter in "".join(groups)}
    terms = [
        "".join(data.draw(st.permutations(t)))
        for t in (batch + summed + left, batch + summed + right, batch + left + right)
    ]
    a, b, g = (
        np.round(2 * normal(*(sizes[c] for c in term), seed=i)) for i, term in enumerate(terms)
    )
    fn = functools.partial(jnp.einsum, "{},{}->{}".format(*terms))
    assert_close(with_gradients(autocast(fn, "bf16"))((a, b), g), with_gradients(fn)((a, b), g))


def layer(w, x):
    return jnp.tanh(x @ w)


def in_shard_map(w, x):
    mesh = Mesh(np.array(jax.devices()), ("d",))
    return jax.shard_map(layer, mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"))(w, x)


WRAPPED = {
    "jit": lambda w, x: jax.jit(layer)(w, x),
    "remat": lambda w, x: jax.checkpoint(layer)(w, x),
    "cond": lambda w, x: lax.cond(x.sum() < 1e9, layer, lambda w, x: x, w, x),
    "scan": lambda w, x: lax.scan(
        lambda c, y: (layer(w, c + y), c), x, jnp.stack([x, -x, x]), reverse=True
    )[1],
    "scan of weights": lambda w, x: lax.scan(
        lambda c, w: (layer(w, c), None), x, jnp.stack([w, w.T])
    )[0],
    "carry that becomes dependent": lambda w, x: lax.scan(
        lambda c, _: (c @ W + w[:1], None), x, length=3
    )[0],
    "vmap": lambda w, x: jax.vmap(layer, (None, 0))(w, jnp.stack([x, 2 * x])),
    "nested": lambda w, x: lax.map(
        jax.checkpoint(lambda x: jax.jit(layer)(w, x)), jnp.stack([x, -x])
    ),
    "shard_map": in_shard_map,
}


@pytest.mark.parametrize("mode", ["bfloat16", "fp8_hybrid"])
@pytest.mark.parametrize("name", WRAPPED)
def test_it_reaches_inside(name, mode):
    def gradient(fn):
        return jax.jit(jax.value_and_grad(lambda w, x: jnp.sum(fn(w, x) ** 2), argnums=(0, 1)))

    converted = gradient(autocast(WRAPPED[name], mode))
    assert low_share(flops_by_type(converted.trace(W, X))) == 1
    gap = error(converted(W, X)[1], gradient(WRAPPED[name])(W, X)[1])
    assert 1e-4 < gap < {"bfloat16": 0.02, "fp8_hybrid": 0.25}[mode]


def test_while_loops():
    def loop(w, x):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, layer(w, c[1])), (0, x))[1]

    assert 1e-4 < error(autocast(loop, "bf16")(W, X), loop(W, X)) < 0.02


def test_it_composes_with_vmap_of_grad():
    per_example = jax.grad(lambda w, x: autocast(layer, "bf16")(w, x).sum())
    assert_close(
        jax.vmap(per_example, (None, 0))(W, X[:4]),
        np.stack([per_example(W, x) for x in X[:4]]),
        atol=1e-6,
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_it_composes_with_sharding(axis_type):
    mesh = Mesh(np.array(jax.devices()), ("d",), axis_types=(axis_type,))
    step = jax.jit(jax.value_and_grad(lambda w, x: autocast(layer, "bf16")(w, x).sum()))
    x = X.reshape(8, 4, 16)
    expected = step(W, x)
    with jax.sharding.use_mesh(mesh) if hasattr(jax.sharding, "use_mesh") else jax.set_mesh(mesh):
        got = step(
            jax.device_put(W, NamedSharding(mesh, P())),
            jax.device_put(x, NamedSharding(mesh, P("d"))),
        )
    assert error(got, expected) < 1e-6


def test_custom_rules_are_kept_and_reported():
    @jax.custom_vjp
    def reversed_gradient(w):
        return X @ w

    reversed_gradient.defvjp(lambda w: (X @ w, None), lambda _, g: (-X.T @ g,))
    gradient = jax.grad(lambda w: autocast(reversed_gradient, "bf16")(w).sum())(W)
    assert error(gradient, -X.T @ np.ones_like(X)) < 1e-6
    (operation,) = explain(reversed_gradient, "bf16")(W)
    assert (operation.mode, operation.reason) == (
        "float32",
        "its function has a custom derivative rule",
    )


def test_ids_stored_as_floats_and_preprocessing_are_untouched():
    def model(w, batch, activation):
        features = batch[:, 1:] @ jnp.eye(15, 16, dtype=batch.dtype)  # A front end.
        return getattr(jnp, activation)(features @ w), batch[:, 0].astype(int), features

    batch = X.copy()
    batch[:, 0] = 4_194_301
    _, ids, features = jax.jit(autocast(model, "bf16"), static_argnums=2)(W, batch, "tanh")
    assert (ids == 4_194_301).all() and (features[:, :15] == X[:, 1:]).all()
    assert [op.reason for op in explain(model, "bf16")(W, batch, "tanh")] == [
        "it depends on no parameter",
        "",
    ]
    # The whole-tree recipe is the one that does destroy them.
    assert (autocast(model, Policy("bf16", cast="tree"))(W, batch, "tanh")[1] == 4_194_304).all()


@pytest.mark.parametrize(
    ("fn", "mode", "reason"),
    [
        (lambda w: X @ w, "fp8_hybrid", ""),
        (lambda w: X @ w[:, :10], "bfloat16", "divide by 16"),
        (lambda w: jnp.stack([w, w]) @ jnp.stack([w, w]), "bfloat16", "batched"),
        (lambda w: lax.conv(X[None], w.reshape(8, 32, 1), (1,), "SAME"), "bfloat16", "convolution"),
        (lambda w: jnp.dot(X, w, precision="highest"), "float32", "asks for"),
        (lambda w: (99 * w).astype(int) @ (99 * w).astype(int), "int32", "int32"),
        (lambda w: jnp.einsum("ab,a->ab", w, w[0]), "float32", "elementwise"),
    ],
)
def test_fallbacks_go_layer_by_layer(fn, mode, reason):
    (operation,) = explain(fn, "fp8")(W)
    assert operation.mode == mode and reason in operation.reason
    assert error(autocast(fn, "fp8")(W), fn(W)) < {"fp8_hybrid": 0.06, "bfloat16": 0.01}.get(
        mode, 1e-7
    )


def test_explained_flops_are_those_of_the_lowered_gradient():
    def fn(w):
        return WRAPPED["scan of weights"](
            w, lax.conv(X[None], w.reshape(8, 32, 1), (1,), "SAME")[0]
        )

    lowered = flops_by_type(jax.jit(jax.grad(lambda w: fn(w).sum())).trace(W))
    assert sum(op.flops + op.backward_flops for op in explain(fn, "bf16")(W)) == sum(
        lowered.values()
    )


def test_parameters_in_another_position():
    assert (
        explain(lambda x, w: (jnp.dot(x, x.T), x @ w), "bf16", params_argnums=1)(X, W)[0].mode
        == "float32"
    )
    with pytest.raises(TypeError, match="by position"):
        autocast(layer, "bf16")(w=W, x=X)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("BF16", "bfloat16"),
        ("fp16", "float16"),
        ("fp8", "fp8_hybrid"),
        (jnp.bfloat16, "bfloat16"),
        (np.float16, "float16"),
        (np.dtype("float32"), "float32"),
        (jnp.float8_e4m3fn, "fp8_e4m3"),
    ],
)
def test_names_of_modes(name, mode):
    assert Policy(name).mode == mode


@pytest.mark.parametrize("name", ["int8", jnp.float64, 16, None])
def test_other_names_are_refused_with_the_list(name):
    with pytest.raises(ValueError, match=", ".join(precision.MODES)):
        Policy(name)


def test_tree_casts_leave_all_but_floats_alone():
    tree = [jnp.ones(2), np.arange(2, dtype="i"), jnp.array(True), jax.random.key(0), "text"]
    for cast, dtype in ((precision.to_bf16, jnp.bfloat16), (precision.to_f16, jnp.float16)):
        first, *rest = cast(tree)
        assert first.dtype == dtype and all(a is b for a, b in zip(rest, tree[1:], strict=True))
        assert precision.to_f32(first).dtype == jnp.float32
