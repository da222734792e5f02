"""The official language model and translator, made small."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ... import spec
from .. import cmudict, shakespeare
from ..base import SmallWorkload
from ..batches import Batch
from ..layers import Dropout
from ..zoo.kinds import SYMBOLS
from .parts import PreNormBlock, sinusoids
from .resizable import Resizable

_HEAD = 32


def _rotary_unit_vectors(x: jax.Array) -> jax.Array:
    """Applies rotary position encodings, and scales each vector to unit length."""
    sin, cos = np.split(sinusoids(x.shape[1], _HEAD)[:, :, None], 2, -1)
    a, b = jnp.split(x, 2, -1)
    x = jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)
    return x * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-12)


class _DecoderBlock(nn.Module):
    depth: int  # Of the whole decoder, which scales the initial weights of the residual branches.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        length, width = x.shape[1:]
        dense = functools.partial(nn.DenseGeneral, use_bias=False)
        inner = functools.partial(dense, kernel_init=nn.initializers.normal(0.02))
        outer = functools.partial(
            dense, width, kernel_init=nn.initializers.normal(0.02 / math.sqrt(2 * self.depth))
        )
        y = nn.RMSNorm()(x)
        q, k, v = (inner((width // _HEAD, _HEAD), name=n)(y) for n in ("query", "key", "value"))
        start = nn.initializers.constant(math.log2(length**2 - length))
        scores = jnp.einsum("bqhd,bkhd->bhqk", *map(_rotary_unit_vectors, (q, k)))
        scores *= self.param("attn_scale", start, ())
        weights = nn.softmax(jnp.where(jnp.tri(length, dtype=bool)[None, None], scores, -1e30))
        x += outer(name="attn_out_proj")(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))
        return x + outer()(nn.glu(inner(4 * width)(nn.RMSNorm()(x))))


class _Decoder(nn.Module):
    width: int
    depth: int = 2
    vocabulary: int = shakespeare.VOCABULARY

    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        start = nn.initializers.normal(0.02)
        table = nn.Embed(self.vocabulary, self.width, embedding_init=start, name="embed")
        x = table(batch["inputs"])
        for _layer in range(self.depth):
            x = _DecoderBlock(self.depth)(x)
        return table.attend(nn.RMSNorm()(x))


class SmallLm(Resizable, shakespeare.Workload):
    """Like finewebedu_lm: a decoder of width 64 with a tied embedding, RoPE, QK norm and GLU."""

    model, output_layer, chosen_batch_size = _Decoder(64), "embed", 16
    family, width_multiple = "small_lm", _HEAD
    step_hint, eval_period_steps, max_allowed_runtime_sec = 500, 10, 1200
    num_validation_examples, num_eval_train_examples, num_test_examples = 128, 16, 16
    eval_batch_size = 16


class SmallLmLong(SmallLm):
    """The decoder of width 64, for five times as many steps."""

    step_hint, eval_period_steps = 2500, 50
    family = "small_lm_examples40000"


class SmallLm128(SmallLm):
    """The decoder, at a width of 128."""

    model = _Decoder(128)


class SmallLm256(SmallLm):
    """The decoder, at a width of 256."""

    model = _Decoder(256)


class _Translator(nn.Module):
    width: int = 32
    depth: int = 1  # Of the encoder, and of the decoder.

    @nn.compact
    def __call__(self, batch: Batch, train: bool, _: bool, rate: float) -> jax.Array:
        width, start = self.width, nn.initializers.normal(1)
        table = nn.Embed(SYMBOLS, width, embedding_init=start, name="shared_embedding")

        def embedded(tokens: jax.Array) -> jax.Array:
            return Dropout()(table(tokens) + sinusoids(cmudict.LENGTH, width), train, rate)

        spelled = (batch["inputs"] > 0)[:, None, None]
        x = embedded(batch["inputs"])
        for _layer in range(self.depth):
            x = PreNormBlock(is_vit=False)(x, train, rate, (None, spelled))
        earlier = None, jnp.tri(cmudict.LENGTH, dtype=bool)[None, None]
        y = embedded(jnp.pad(batch["targets"][:, :-1], ((0, 0), (1, 0))))
        encoded = nn.LayerNorm()(x), spelled
        for _layer in range(self.depth):
            y = PreNormBlock(is_vit=False)(y, train, rate, earlier, encoded)
        return table.attend(nn.LayerNorm()(y)) / math.sqrt(width)


class SmallWmt(Resizable, cmudict.Workload):
    """Like wmt: an encoder, a decoder and the logits share one embedding of unit deviation."""

    model, chosen_batch_size, max_allowed_runtime_sec = _Translator(), 32, 600  # type: ignore[assignment]
    family, width_multiple = "small_wmt", 2
    target_metric_name, higher_is_better = "loss", False
    step_hint, eval_period_steps = 900, 15

    def _measure(
        self, logits: spec.Tensor, batch: Batch, params: spec.ParameterContainer
    ) -> dict[str, jax.Array]:
        return {}

    _summarize = SmallWorkload._summarize
