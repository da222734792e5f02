"""Whatever a function does besides returning, it does under autocast too, or is refused."""

import dataclasses
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.errors import TraceContextError

from submissions.precision import Policy, autocast, explain

from .nets import nnx_or_skip

pytestmark = pytest.mark.usefixtures("other_peoples_code")

# Small whole numbers, whose products every 16-bit format holds exactly.
W, X, V = np.random.default_rng(0).integers(-2, 3, (3, 16, 16)).astype(np.float32)
POLICIES = pytest.mark.parametrize("policy", ["bf16", Policy("bf16", "tree")], ids=["ops", "tree"])


@pytest.fixture
def nnx():
    return nnx_or_skip()


@pytest.fixture
def make_net(nnx):
    class Net(nnx.Module):
        def __init__(self):
            self.w, self.calls = nnx.Param(jnp.array(W)), nnx.Variable(jnp.array(0))
            self.norm = nnx.BatchNorm(16, momentum=0.99, rngs=nnx.Rngs(0))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(1))

        def __call__(self, x, rngs=None):
            self.calls[...] += 1
            self.seen = nnx.Intermediate(x @ self.w[...])
            return self.dropout(self.norm(self.seen[...]), rngs=rngs)

    return Net


def check_after_two_calls(net, outputs, masks):
    assert net.calls[...] == 2 and net.w[...].dtype == np.float32
    np.testing.assert_array_equal(net.seen[...], X @ W)
    np.testing.assert_allclose(net.norm.mean[...], (1 - 0.99**2) * (X @ W).mean(0), atol=1e-6)
    np.testing.assert_array_equal(np.array(outputs) == 0, masks)
    assert not np.array_equal(*masks)


def masks_of(call):
    return [call(X) == 0 for _ in range(2)]


@POLICIES
def test_an_nnx_module_advances_under_jit_and_grad(nnx, make_net, policy):
    net, forward = make_net(), autocast(lambda net, x: net(x), policy)
    step = nnx.jit(nnx.grad(lambda net: ((y := forward(net, X)).sum(), y), has_aux=True))
    grads, outputs = zip(step(net), step(net), strict=True)
    check_after_two_calls(net, outputs, masks_of(make_net()))
    np.testing.assert_allclose(grads[0]["norm"]["bias"][...], 2 * (outputs[0] != 0).sum(0))


@pytest.mark.parametrize(
    "call",
    [
        lambda net, rngs: autocast(net, "bf16")(X, rngs),
        lambda net, rngs: autocast(net.__call__, "bf16")(X, rngs=rngs),
        lambda net, rngs: autocast(lambda d: d["a"](X, d["b"][0]), "bf16")({"a": net, "b": [rngs]}),
        lambda net, rngs: autocast(lambda a, b, r: b(X, r), "bf16")(net, net, rngs),
    ],
    ids=["the_function", "a_method", "nested", "twice"],
)
def test_nnx_objects_advance_wherever_they_are(nnx, make_net, call):
    net, plain, rngs, same = make_net(), make_net(), nnx.Rngs(5), nnx.Rngs(5)
    outputs = [call(net, rngs), call(net, rngs)]
    check_after_two_calls(net, outputs, masks_of(lambda x: plain(x, same)))


def test_an_nnx_modules_weights_are_parameters_and_explain_changes_nothing(make_net):
    net = make_net()
    for policy in ("bf16", Policy("bf16", "tree")):
        (operation,) = explain(lambda net, x: net(x), policy)(net, X)
        assert operation.mode == "bfloat16" and net.calls[...] == 0


def test_a_module_that_is_only_read_may_come_from_outside_a_jit(nnx):
    layer = nnx.Linear(16, 16, kernel_init=lambda *_: jnp.array(W), rngs=nnx.Rngs(0))
    forward = autocast(lambda layer, x: layer(x), "bf16")
    np.testing.assert_array_equal(jax.jit(lambda x: forward(layer, x))(X), X @ W)


def test_other_changes_to_a_module_are_refused_and_leave_it_whole(make_net):
    net = make_net()
    with pytest.raises(TypeError, match=r"NNX object .* Pass it as an argument"):
        autocast(lambda x: net.norm(x), "bf16")(X)
    with pytest.raises(TypeError, match="Do that before the call"):
        autocast(lambda net: (net(X), net.eval()), "bf16")(net)
    with pytest.raises(TraceContextError):  # As without autocast.
        jax.jit(lambda x: autocast(net.norm, "bf16")(x))(X)
    with pytest.raises(TypeError, match="Do that before the call"):
        autocast(lambda net: setattr(net, "more", type(net)()), "bf16")(net)
    assert net.calls[...] == 0 and not net.norm.mean[...].any() and not net.dropout.deterministic


def test_a_bare_variable_and_a_split_state_advance(nnx, make_net):
    net, count = make_net(), nnx.Variable(jnp.array(0))
    graph, state = nnx.split(net)

    def fn(state, count):
        count[...] += 1
        model = nnx.merge(graph, state)
        return model.norm(X @ model.w[...]), nnx.state(model)

    _, new = autocast(fn, "bf16")(state, count)
    assert count[...] == 1
    np.testing.assert_allclose(new["norm"]["mean"][...], 0.01 * (X @ W).mean(0), atol=1e-6)


def test_equinox_returns_its_state():
    eqx = pytest.importorskip("equinox")
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(16, "rows", momentum=0.5, mode="batch")
    forward = autocast(lambda w, x, state: norm(x @ w, state), "bf16")
    _, state = jax.vmap(forward, (None, 0, None), (0, None), "rows")(W, X, state)
    np.testing.assert_allclose(state.get(norm.batch_state_index)[0], (X @ W).mean(0) / 2)


def test_a_bound_linen_module_is_refused():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return autocast(nn.BatchNorm(False), "bf16")(x)

    with pytest.raises(TypeError, match="the linen model's `apply`"):
        jax.eval_shape(Net().init, jax.random.key(0), X)


@POLICIES
def test_dicts_and_lists_are_changed_in_place(policy):
    def fn(params, x, log):
        params["state"]["last"] = x @ params["w"]
        del params["state"]["old"]
        log[0:2] = ["called"]
        log.append(params["state"])
        return params["state"]

    state, log = {"old": 1, "kept": W}, ["a", "b", "c", "d"]
    explain(fn, policy)({"w": W, "state": state}, X, log=log)
    assert list(state) == ["old", "kept"] and log == ["a", "b", "c", "d"]
    returned = autocast(fn, policy)({"w": W, "state": state}, X, log=log)
    assert list(state) == ["kept", "last"] and state["kept"] is W
    assert log[:-1] == ["called", "c", "d"]
    np.testing.assert_array_equal([d["last"] for d in (state, log[-1], returned)], [X @ W] * 3)


def test_other_arguments_need_not_be_pytrees():
    result = autocast(lambda w, table: table[None] @ w, "bf16")(W, {None: X, "a": object()})
    np.testing.assert_array_equal(result, X @ W)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    w: jax.Array


@pytest.mark.parametrize("kind", [Box, types.SimpleNamespace])
def test_an_array_stored_in_an_attribute_is_refused(kind):
    def fn(w, box):
        box.w = X @ w

    with pytest.raises(TypeError, match="Return the array"):
        autocast(fn, "bf16", params_argnums=(0, 1))(W, kind(w=W))


def test_callbacks_and_references_act_once_in_each_turn():
    new_ref = getattr(jax, "new_ref", None) or jax.experimental.mutable_array
    total, seen = new_ref(jnp.zeros((16, 16))), []

    def turn(w, x):
        total[...] += x @ w
        jax.debug.callback(seen.append, x, ordered=True)
        return w, None

    jax.jit(autocast(lambda w: jax.lax.scan(turn, w, np.stack([X, V])), "bf16"))(W)
    jax.effects_barrier()
    np.testing.assert_array_equal(total[...], (X + V) @ W)
    np.testing.assert_array_equal(seen, [X, V])


def gradient_in(mode):
    return jax.grad(autocast(lambda w: jnp.square(X @ w).sum() / 2, mode))


SECOND_DERIVATIVES = pytest.mark.parametrize(
    "product",
    [
        lambda gradient: jax.jvp(gradient, (W,), (V,))[1],
        lambda gradient: jax.jit(jax.vmap(lambda v: jax.jvp(gradient, (W,), (v,))[1]))(V[None])[0],
        lambda gradient: jax.jit(jax.grad(lambda w: (gradient(w) * V).sum()))(W),
    ],
    ids=["forward", "forward_in_jit_and_vmap", "reverse"],
)


@SECOND_DERIVATIVES
def test_second_derivatives_are_right_in_16_bits_and_refused_in_fp8(product):
    for mode in ("bf16", "fp16"):
        np.testing.assert_allclose(product(gradient_in(mode)), X.T @ X @ V, rtol=2**-7)
    with pytest.raises(TypeError, match=r'autocast\(fn, "bfloat16"\)'):
        product(gradient_in("fp8"))


def test_a_stopped_fp8_gradient_may_be_used_in_a_loss():
    """Sharpness-aware training does so."""
    gradient = gradient_in("fp8")
    got = jax.jit(jax.grad(lambda w: (jax.lax.stop_gradient(gradient(w)) * w).sum()))(W)
    assert np.linalg.norm(got - X.T @ X @ W) < 0.1 * np.linalg.norm(X.T @ X @ W)
