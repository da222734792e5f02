"""Output layers: from the forward pass where there is one, and else from the parameters alone."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from submissions import muon, optim
from submissions.core.features.output_layers import first_settings
from submissions.core.features.roles import roles_by_path
from submissions.core.migrations import version_1
from submissions.optim.paths import named_leaves

from ..support import Run, assert_close
from .plain import Plain

BATCH = {"inputs": np.ones((4, 8), "f"), "targets": np.ones((4, 8), "f")}


def scanned(p, x):
    return jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, p["layers"])[0]


def decoded(p, x):
    def step(x, _):
        output = jnp.tanh(x @ p["a"]) @ p["b"]
        return output, output

    return jax.lax.scan(step, x, length=3)[1]


def looped(p, x):
    return jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ p["b"], x @ p["a"]) @ p["c"]


def attended(p, x):
    return (jax.nn.softmax((x @ p["a"]) @ (x @ p["b"]).T) @ x) @ p["c"]


def normalised(w):
    return w / jnp.linalg.norm(jnp.ones(8) @ w)


def ids(x):
    return x[:, 0].astype(int)


# All the matrices are square, and their names mislead or say nothing.
FORWARD_PASSES = {
    "a chain": (lambda p, x: jnp.tanh(x @ p["head"]) @ p["a"], {"a"}),
    "two heads": (lambda p, x: ((h := x @ p["c"]) @ p["a"], h @ p["b"]), {"a", "b"}),
    "a residual stream": (lambda p, x: (h := x + x @ p["b"]) + h @ p["a"], {"a"}),
    "features that are returned too": (lambda p, x: (h := x @ p["b"], h @ p["a"]), {"a"}),
    "a tied embedding": (lambda p, x: (p["embed"][ids(x)] @ p["head"]) @ p["embed"].T, set()),
    "an embedding with no telling name": (lambda p, x: p["b"][ids(x)] @ p["a"], {"a"}),
    "a vector last": (lambda p, x: (x @ p["head"]) @ p["vector"], set()),
    "a low-rank pair": (lambda p, x: (x @ p["c"]) @ (p["a"] @ p["b"]), {"a", "b"}),
    "a head for each task": (
        lambda p, x: jnp.einsum("bi,bio->bo", x @ p["head"], p["layers"][ids(x)]),
        {"layers"},
    ),
    "spectral normalisation": (lambda p, x: x @ normalised(p["b"]) @ normalised(p["a"]), {"a"}),
    "a generator": (lambda p, x: (jnp.ones((4, 8)) @ p["b"] + p["vector"][None]) @ p["a"], {"a"}),
    "attention": (attended, {"c"}),
    "a scan and a head": (lambda p, x: scanned(p, x) @ p["a"], {"a"}),
    "a scan alone": (scanned, set()),
    "a decoder that reads its output": (decoded, {"b"}),
    "a while loop": (looped, {"c"}),
    "calls": (jax.jit(jax.checkpoint(lambda p, x: nn.relu(x @ p["b"]) @ p["a"])), {"a"}),
    "branches": (
        lambda p, x: jax.lax.cond(
            x[0, 0] > 0, lambda h: h @ p["a"], lambda h: h @ p["b"], x @ p["c"]
        ),
        {"a", "b"},
    ),
    "no layer, so the name counts": (lambda p, x: x * p["a"].sum(), {"head"}),
}


def traced_roles(workload, keys=None):
    params, state = workload.init_model_fn(None)
    settings = first_settings(muon.SUBMISSION.settings, keys, workload, params, state, BATCH)
    return roles_by_path(workload, params, settings.roles or ())


@pytest.mark.parametrize(("apply", "heads"), FORWARD_PASSES.values(), ids=FORWARD_PASSES)
def test_the_trace_shows_the_heads(apply, heads):
    params = {name: np.ones((8, 8), "f") for name in ("a", "b", "c", "head", "embed")}
    params |= {"vector": np.ones(8, "f"), "layers": np.ones((3, 8, 8), "f")}
    roles = traced_roles(Plain(params, apply))
    assert {path for path, role in roles.items() if role.startswith("head")} == heads


def nested_workload():
    """Flax numbers the outer layer first, and the widths fit either order."""

    class Nested(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(8)(nn.relu(nn.Dense(16)(x)))

    params = Nested().init(jax.random.PRNGKey(0), BATCH["inputs"])["params"]
    workload = Plain(params, lambda params, x: Nested().apply({"params": params}, x))
    workload.is_output_params = lambda name: name == "Dense_1"
    return workload


def test_the_trace_beats_the_workloads_word_and_an_override_beats_the_trace():
    roles = traced_roles(nested_workload())
    assert (roles["Dense_0/kernel"], roles["Dense_1/kernel"]) == ("head:io", "hidden:io")
    roles = traced_roles(nested_workload(), {"roles": {"Dense_0/kernel": "hidden"}})
    assert (roles["Dense_0/kernel"], roles["Dense_1/kernel"]) == ("hidden:io", "hidden:io")


def test_a_resumed_trial_keeps_the_heads_of_its_trace(caplog):
    run = Run("muon", {}, nested_workload(), lambda _: BATCH).train(2)
    resumed = run.resumed().train(1)
    assert [role.kind for role in resumed.rest.config.roles] == ["bias", "head", "bias", "hidden"]
    assert_close(resumed.params, run.train(1).params)
    assert "keeps the settings" not in caplog.text


def layers(widths, kernel="kernel", bias="bias"):
    shapes = {f"{name}/{kernel}": shape for name, shape in widths.items()}
    shapes |= {f"{name}/{bias}": shape[-1:] for name, shape in widths.items()}
    return unflatten_dict({p: jax.ShapeDtypeStruct(s, "f") for p, s in shapes.items()}, "/")


def numbered(stem, *shapes):
    return {f"{stem}_{number}": shape for number, shape in enumerate(shapes)}


PARAMETERS = {
    "a nested call": (numbered("Dense", (48, 10), (64, 48)), {"Dense_0"}),
    "a nested call that widens": (numbered("Dense", (48, 100), (64, 48)), {"Dense_0"}),
    "widths that fit either order": (numbered("Dense", (48, 64), (64, 48)), set()),
    "an autoencoder": (numbered("Dense", (64, 48), (48, 32), (32, 64)), {"Dense_2"}),
    "two heads": (numbered("Dense", (9, 64), (64, 64), (64, 4), (64, 1)), {"Dense_2", "Dense_3"}),
    "two named heads": (
        {**numbered("Dense", (9, 64), (64, 64)), "policy": (64, 4), "value": (64, 1)},
        {"policy", "value"},
    ),
    "two towers": (
        numbered("actor/Dense", (9, 64), (64, 4)) | numbered("critic/Dense", (9, 64), (64, 1)),
        {"actor/Dense_1", "critic/Dense_1"},
    ),
    "brax": (numbered("params/hidden", (27, 32), (32, 32), (32, 16)), {"params/hidden_2"}),
    "brax, with as many outputs as inputs": (
        numbered("params/hidden", (8, 32), (32, 32), (32, 8)),
        {"params/hidden_2"},
    ),
    "haiku": ({"linear": (20, 32), "linear_1": (32, 10)}, {"linear_1"}),
    "haiku, after a convolution": (
        {"conv2_d": (3, 3, 3, 8), "linear": (392, 32), "linear_1": (32, 8)},
        {"linear_1"},
    ),
    "haiku's MLP": (numbered("mlp/~/linear", (20, 32), (32, 10)), {"mlp/~/linear_1"}),
    "gated layers": (
        numbered("Dense", (9, 16), (16, 64), (32, 16), (16, 64), (32, 16), (16, 10)),
        {"Dense_5"},
    ),
}


@pytest.mark.parametrize("names", [("kernel", "bias"), ("w", "b")], ids=["flax", "haiku"])
@pytest.mark.parametrize(("widths", "heads"), PARAMETERS.values(), ids=PARAMETERS)
def test_the_parameters_alone_show_the_heads(widths, heads, names):
    roles = named_leaves(optim.find_roles(layers(widths, *names)))
    assert {"/".join(x.names[:-1]) for x in roles if x.value.kind == "head"} == heads


def test_a_number_that_the_widths_contradict_is_not_taken_from_the_workload():
    params = layers(numbered("Dense", (9, 64), (64, 64), (64, 4)))
    workload = Plain(params, None)
    workload.is_output_params = lambda name: name == "Dense_1"
    roles = roles_by_path(workload, params, ())
    assert [path for path, role in roles.items() if "head" in role] == ["Dense_2/kernel"]


def test_a_checkpoint_without_a_record_gets_the_roles_of_its_release():
    params = layers(numbered("Dense", (48, 10), (64, 48)))
    params["ConvTranspose_0"] = {"kernel": np.ones((4, 4, 8, 16)), "bias": np.ones(8)}
    workload = Plain(params, None)
    roles = roles_by_path(workload, params, tuple(version_1._second_heads(workload, params)))
    kernels = [role for path, role in roles.items() if path.endswith("kernel")]
    assert kernels == ["hidden:iiio", "hidden:io", "head:io"]
