"""A shallow language model whose large table is tied to its logits, as the official one's is."""

import jax
import jax.numpy as jnp
import numpy as np

from ..toy import Toy

VOCABULARY, WIDTH, HEADS = 50_257, 512, 8


def batch(size=64, length=1024):
    return dict.fromkeys(("inputs", "targets"), jax.ShapeDtypeStruct((size, length), np.int32))


def shapes(depth):
    def kernel(*shape):
        return {"kernel": jax.ShapeDtypeStruct(shape, np.float32)}

    block = {name: kernel(WIDTH, WIDTH) for name in ("query", "key", "value", "mix")}
    block |= {"up": kernel(WIDTH, 8 * WIDTH), "down": kernel(4 * WIDTH, WIDTH)}
    block |= {name: jax.ShapeDtypeStruct((WIDTH,), np.float32) for name in ("gain_0", "gain_1")}
    block |= {"sharpness": jax.ShapeDtypeStruct((), np.float32)}
    table = jax.ShapeDtypeStruct((VOCABULARY, WIDTH), np.float32)
    return {"embed": {"embedding": table}} | {f"block_{n}": block for n in range(depth)}


def unit(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def block(weights, x):
    def dense(name, x):
        return x @ weights[name]["kernel"]

    normal = unit(x) * weights["gain_0"][None, None]
    q, k, v = (dense(n, normal).reshape(*x.shape[:2], HEADS, -1) for n in ("query", "key", "value"))
    scores = jnp.einsum("bqhd,bkhd->bhqk", unit(q), unit(k))
    scores = weights["sharpness"] * jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9)
    x += dense("mix", jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v).reshape(x.shape))
    return x + dense("down", jax.nn.glu(dense("up", unit(x) * weights["gain_1"][None, None])))


class Tied(Toy):
    model_params_types = None

    def is_output_params(self, param_key):
        return False

    def model_fn(self, params, batch, *_, **__):
        table = params["embed"]["embedding"]
        x = jnp.take(table, batch["inputs"], axis=0)
        for name in sorted(params.keys() - {"embed"}):
            x = block(params[name], x)
        return unit(x) @ table.T, None

    def loss_fn(self, label_batch, logits_batch, label_smoothing, **_):
        logs = jax.nn.log_softmax(logits_batch)
        chosen = jnp.take_along_axis(logs, label_batch[..., None], -1)[..., 0]
        losses = (label_smoothing - 1) * chosen - label_smoothing * logs.mean(-1)
        return {"summed": losses.sum(), "n_valid_examples": losses.size}
