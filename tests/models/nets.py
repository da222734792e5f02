"""One model, batch norm and then dropout and a gain, in every form that make_workload takes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

WIDTH, MOMENTUM, RATE, EPSILON = 4, 0.75, 0.5, 1e-5


def nnx_or_skip():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def linen():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(not train, momentum=MOMENTUM)(x)
            self.sow("seen", "x", x)
            return nn.Dropout(RATE)(x, deterministic=not train)

    return Net()


def linen_without_flags():
    return nn.Sequential(
        [nn.BatchNorm(False, momentum=MOMENTUM), nn.Dropout(RATE, deterministic=False)]
    )


def nnx_class():
    nnx = nnx_or_skip()

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.BatchNorm(WIDTH, momentum=MOMENTUM, rngs=rngs)
            self.dropout = nnx.Dropout(RATE, rngs=rngs)

        def __call__(self, x):
            self.seen = nnx.Intermediate(x)
            return self.dropout(self.norm(x))

    return Net


def nnx_instance():
    return nnx_class()(nnx_or_skip().Rngs(0))


def equinox_function():
    eqx = pytest.importorskip("equinox")
    return lambda key: eqx.nn.Sequential(
        [eqx.nn.BatchNorm(WIDTH, "rows", momentum=MOMENTUM, mode="batch"), eqx.nn.Dropout(RATE)]
    )


def equinox_pair():
    return pytest.importorskip("equinox").nn.make_with_state(equinox_function())(None)


def init_and_apply():
    def init(key):
        return {"gain": jnp.ones(WIDTH)}, {"mean": jnp.zeros(WIDTH), "var": jnp.ones(WIDTH)}

    def apply(params, state, x, key, train, dropout_rate=RATE):
        seen = {"mean": x.mean(0), "var": x.var(0)} if train else state
        x = params["gain"] * (x - seen["mean"]) / jnp.sqrt(seen["var"] + EPSILON)
        x = x * jax.random.bernoulli(key, 1.0 - dropout_rate, x.shape) / (1 - dropout_rate)
        return x, jax.tree.map(lambda a, b: MOMENTUM * a + (1 - MOMENTUM) * b, state, seen)

    return init, apply


FORMS = (
    linen,
    linen_without_flags,
    nnx_class,
    nnx_instance,
    equinox_function,
    equinox_pair,
    init_and_apply,
)
