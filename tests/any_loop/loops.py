"""One small model's weights in linen, NNX and Equinox, each with its library's way of updating."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

from submissions import optim

SIDE, TOTAL_STEPS, STEPS, RATE = 16, 40, 5, 0.01
LAYERS = ("up", "down", "head")
OURS = ("sprint", "muon", "soap", "shampoo")
KEYS = {"muon": {"dtype": "float32"}, "shampoo": {"root_interval": 3}}


def factory(name):
    """Returns the optimizer's function, and its arguments but for the learning rate."""
    if name == "adamw":
        return optax.adamw, {"weight_decay": 0.0}
    return getattr(optim, name), {"steps": TOTAL_STEPS, "warmup_factor": 0.0, **KEYS.get(name, {})}


def make(name, **keys):
    function, usual = factory(name)
    return function(**{"learning_rate": RATE, **usual, **keys})


def drawn(seed, layers=LAYERS):
    normal = np.random.default_rng(seed).normal
    shapes = {"kernel": (SIDE, SIDE), "bias": (SIDE,)}
    return {x: {n: normal(0, 0.25, s).astype("f") for n, s in shapes.items()} for x in layers}


def layer_of(path):
    """Returns a leaf's layer and its own name, whatever its containers are."""
    return jax.tree_util.keystr(path, simple=True, separator="/").split("/")[:2]


def like(tree, values):
    def value(path, leaf):
        layer, name = layer_of(path)
        return jax.device_put(values[layer][name], getattr(leaf, "sharding", None))

    return jax.tree.map_with_path(value, tree)


def plain(tree):
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        layer, name = layer_of(path)
        found.setdefault(layer, {})[name] = np.asarray(leaf)
    return found


class Loop:
    """On plain dicts. Each step's gradient is drawn from its number."""

    def __init__(self, optimizer, place=None, start=None):
        self.optimizer, self.steps = optimizer, 0
        self.start(jax.device_put(start or drawn(0), place))

    def start(self, params):
        self.params, self.state = params, self.optimizer.init(params)

    def apply(self, grads):
        updates, self.state = self.optimizer.update(grads, self.state, self.params)
        self.params = optax.apply_updates(self.params, updates)

    def train(self, steps=STEPS):
        for _ in range(steps):
            self.steps += 1
            self.apply(like(self.params, drawn(self.steps, sorted(plain(self.params)))))
        return self


class Linen(Loop):
    def start(self, params):
        boxed = jax.tree.map(lambda x: nn.Partitioned(x, ("data", None)[: x.ndim]), params)
        self.own = TrainState.create(apply_fn=None, params=boxed, tx=self.optimizer)

    params = property(lambda self: self.own.params)
    state = property(lambda self: self.own.opt_state)

    def apply(self, grads):
        self.own = self.own.apply_gradients(grads=grads)


class Nnx(Loop):
    def start(self, params):
        nnx = self.nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

        class Holder(nnx.Module):
            def __init__(self, parts):
                for name, part in parts.items():
                    setattr(self, name, Holder(part) if isinstance(part, dict) else nnx.Param(part))

        self.model = Holder(params)
        self.own = nnx.Optimizer(self.model, self.optimizer, wrt=nnx.Param)

    params = property(lambda self: self.nnx.state(self.model, self.nnx.Param))
    state = property(lambda self: self.own.opt_state)

    def apply(self, grads):
        takes_model = "model" in inspect.signature(self.own.update).parameters  # From flax 0.11 on.
        self.own.update(*[self.model] * takes_model, grads)


class Equinox(Loop):
    def start(self, params):
        import equinox as eqx

        class Layer(eqx.Module):
            kernel: jax.Array
            bias: jax.Array
            activation: object = jnp.tanh

        class Net(eqx.Module):
            up: Layer
            down: Layer
            head: Layer

        model = Net(**{name: Layer(**layer) for name, layer in params.items()})
        super().start(eqx.filter(model, eqx.is_array))


LIBRARIES = {"linen": Linen, "nnx": Nnx, "equinox": Equinox}


def assert_same_run(found, expected, name):
    """Compares each weight's distance from the other run with how far that one moved it.

    Bases magnify rounding: under sprint, the last bit of the first weights makes that 0.003.
    """
    limit = 0.01 if name == "sprint" else 0.001
    found, expected = plain(found), plain(expected)
    for layer, start in drawn(0).items():
        for key, wanted in expected[layer].items():
            gap, moved = (np.linalg.norm(x - wanted) for x in (found[layer][key], start[key]))
            assert gap < limit * moved, (layer, key, gap / moved)
