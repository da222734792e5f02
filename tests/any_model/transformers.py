"""One transformer, written four ways. Each has the same weights, under its library's own names."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from submissions.optim.paths import named_leaves

TOKENS, WIDTH, HEADS, HIDDEN, OUTPUTS, DEPTH = 20, 12, 3, 16, 6, 2
SIDES = ("query", "key", "value", "out")
BLOCK = dict.fromkeys(SIDES, (WIDTH, WIDTH)) | {
    "gain": (WIDTH,),
    "up": (WIDTH, HIDDEN),
    "up_bias": (HIDDEN,),
    "down": (HIDDEN, WIDTH),
}
SHAPES = {"table": (TOKENS, WIDTH), "head": (WIDTH, OUTPUTS)} | {
    f"{name}{layer}": shape for name, shape in BLOCK.items() for layer in range(DEPTH)
}
_RNG = np.random.default_rng(0)
WEIGHTS = {name: _RNG.normal(0, 0.3, shape).astype("f") for name, shape in SHAPES.items()}
KINDS = {"table": "embedding", "head": "head", "gain": "norm", "up_bias": "bias"}


def make_batch(index):
    rng = np.random.default_rng([1, index])
    targets = rng.normal(size=(32, 8, OUTPUTS)).astype("f")
    return {"inputs": rng.integers(TOKENS, size=(32, 8), dtype="i"), "targets": targets}


class Model(NamedTuple):
    """`names` says which of `WEIGHTS` each parameter holds: several if it is a stack."""

    params: object
    apply: Callable
    names: dict
    transposed: bool = False

    def filled(self):
        def value(leaf):
            parts = [self._turned(name, WEIGHTS[name]) for name in self.names[leaf.path]]
            return jnp.stack(parts).reshape(leaf.value.shape)

        values = map(value, named_leaves(self.params))
        return jax.tree.unflatten(jax.tree.structure(self.params), values)

    def weights(self, params):
        """Undoes `filled`."""
        return {
            name: self._turned(name, part.reshape(self._turned(name, WEIGHTS[name]).shape))
            for leaf in named_leaves(params)
            for names in [self.names[leaf.path]]
            for name, part in zip(names, np.reshape(leaf.value, (len(names), -1)), strict=True)
        }

    def _turned(self, name, array):
        return array.T if self.transposed and name != "table" else array


def _names(table, head, in_block, prefix):
    names = {table: ["table"], head: ["head"]}
    for layer in range(DEPTH):
        for name, path in zip(BLOCK, in_block, strict=True):
            names.setdefault(f"{prefix.format(layer)}/{path}", []).append(f"{name}{layer}")
    return names


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = x + nn.MultiHeadDotProductAttention(HEADS, use_bias=False)(nn.RMSNorm(1e-5)(x))
        hidden = jnp.tanh(nn.Dense(HIDDEN)(x))
        return x + nn.Dense(WIDTH, use_bias=False)(hidden), None


class Linen(nn.Module):
    scanned: bool

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(TOKENS, WIDTH)(tokens)
        if self.scanned:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(Block, **axes, length=DEPTH)(name="body")(x, None)
        else:
            for _ in range(DEPTH):
                x, _ = Block()(x)
        return nn.Dense(OUTPUTS, use_bias=False)(x)


def linen(scanned=False):
    model = Linen(scanned)
    params = jax.eval_shape(model.init, jax.random.key(0), make_batch(0)["inputs"])["params"]
    paths = [f"MultiHeadDotProductAttention_0/{side}/kernel" for side in SIDES]
    paths += ["RMSNorm_0/scale", "Dense_0/kernel", "Dense_0/bias", "Dense_1/kernel"]
    names = _names("Embed_0/embedding", "Dense_0/kernel", paths, "body" if scanned else "Block_{}")
    return Model(params, lambda params, x: model.apply({"params": params}, x), names)


def nnx_module():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Layer(nnx.Module):
        def __init__(self, rngs):
            self.mix = nnx.MultiHeadAttention(HEADS, WIDTH, use_bias=False, decode=False, rngs=rngs)
            self.norm = nnx.RMSNorm(WIDTH, epsilon=1e-5, rngs=rngs)
            self.up = nnx.Linear(WIDTH, HIDDEN, rngs=rngs)
            self.down = nnx.Linear(HIDDEN, WIDTH, use_bias=False, rngs=rngs)

        def __call__(self, x):
            x = x + self.mix(self.norm(x))
            return x + self.down(jnp.tanh(self.up(x)))

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.tokens = nnx.Embed(TOKENS, WIDTH, rngs=rngs)
            self.body = nnx.Sequential(*(Layer(rngs) for _ in range(DEPTH)))
            self.out = nnx.Linear(WIDTH, OUTPUTS, use_bias=False, rngs=rngs)

        def __call__(self, tokens):
            return self.out(self.body(self.tokens(tokens)))

    return nnx, nnx.eval_shape(lambda: Net(nnx.Rngs(0)))


def nnx():
    nnx, module = nnx_module()
    graph, params = nnx.split(module)
    paths = [f"mix/{side}/kernel" for side in SIDES]
    paths += ["norm/scale", "up/kernel", "up/bias", "down/kernel"]
    names = _names("tokens/embedding", "out/kernel", paths, "body/layers/{}")
    return Model(params, lambda params, x: nnx.merge(graph, params)(x), names)


def equinox():
    import equinox as eqx

    key = jax.random.key(0)

    class Layer(eqx.Module):
        mix: eqx.nn.MultiheadAttention
        pre: eqx.nn.RMSNorm
        up: eqx.nn.Linear
        down: eqx.nn.Linear

        def __call__(self, x):
            x = x + self.mix(*[jax.vmap(self.pre)(x)] * 3)
            return x + jax.vmap(lambda x: self.down(jnp.tanh(self.up(x))))(x)

    class Net(eqx.Module):
        tokens: eqx.nn.Embedding
        body: list
        out: eqx.nn.Linear

        def __call__(self, tokens):
            x = jax.vmap(self.tokens)(tokens)
            for layer in self.body:
                x = layer(x)
            return jax.vmap(self.out)(x)

    def make():
        layer = Layer(
            eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key),
            eqx.nn.RMSNorm(WIDTH, use_bias=False),
            eqx.nn.Linear(WIDTH, HIDDEN, key=key),
            eqx.nn.Linear(HIDDEN, WIDTH, use_bias=False, key=key),
        )
        out = eqx.nn.Linear(WIDTH, OUTPUTS, use_bias=False, key=key)
        return Net(eqx.nn.Embedding(TOKENS, WIDTH, key=key), [layer] * DEPTH, out)

    params, rest = eqx.partition(eqx.filter_eval_shape(make), lambda x: hasattr(x, "shape"))
    paths = [f"mix/{side}_proj/weight" for side in ("query", "key", "value", "output")]
    paths += ["pre/weight", "up/weight", "up/bias", "down/weight"]
    names = _names("tokens/weight", "out/weight", paths, "body/{}")
    return Model(params, lambda params, x: jax.vmap(eqx.combine(params, rest))(x), names, True)


MODELS = {"linen": linen, "scanned": lambda: linen(True), "nnx": nnx, "equinox": equinox}
