"""The official Conformer and DeepSpeech, made small."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from .. import fsdd
from ..batches import Batch
from ..layers import Dropout
from .parts import XAVIER, Dense, sinusoids
from .resizable import Resizable

_TAPS, _SYMBOLS = 5, 11


class _Norm(nn.Module):
    """Layer norm, or batch norm over the frames that are `spoken`. It stores the gain minus 1."""

    @nn.compact
    def __call__(
        self, x: jax.Array, spoken: jax.Array | None = None, update: bool = False
    ) -> jax.Array:
        gain, bias = (self.param(n, nn.initializers.zeros, x.shape[-1:]) for n in ("scale", "bias"))
        if spoken is None:
            x = nn.standardize(x)
        else:
            plain = nn.BatchNorm(not update, momentum=0.9, use_bias=False, use_scale=False)
            x = plain(x, mask=spoken)
        return x * (1 + gain[None, None]) + bias[None, None]


class _FrontEnd(nn.Module):
    """SpecAugment, with two bands and two spans of time masked, and a subsampling by four."""

    width: int

    @nn.compact
    def __call__(self, batch: Batch, train: bool) -> tuple[jax.Array, jax.Array]:
        x, paddings = batch["inputs"]
        if train:
            draws = jax.random.uniform(self.make_rng("dropout"), (4, 2, len(x), 1))
            for (start, length), (axis, longest) in zip(draws, [(1, 8), (2, 5)] * 2, strict=True):
                offset = jnp.arange(x.shape[axis])[None] - start * x.shape[axis]
                x *= jnp.expand_dims((offset < 0) | (offset >= length * longest), 3 - axis)
        for _ in range(2):
            x = nn.relu(nn.Conv(self.width, (3,), 2, kernel_init=XAVIER)(x))
            paddings = paddings[:, ::2]
        return x * (1 - paddings[..., None]), paddings


class _Conformer(nn.Module):
    width: int = 32
    depth: int = 1

    @nn.compact
    def __call__(
        self, batch: Batch, train: bool, update: bool, rate: float
    ) -> tuple[jax.Array, ...]:
        x, paddings = _FrontEnd(self.width)(batch, train)
        spoken = paddings[..., None] == 0

        def feed_forward(x: jax.Array) -> jax.Array:
            return Dense(self.width)(nn.swish(Dense(2 * self.width)(x))) / 2

        def attention(x: jax.Array) -> jax.Array:
            return nn.MultiHeadAttention(2, kernel_init=XAVIER)(x, mask=spoken.mT[:, None])

        def convolution(x: jax.Array, name: str) -> jax.Array:
            x = nn.glu(Dense(2 * self.width)(x)) * spoken
            taps = self.param(name, XAVIER, (_TAPS, 1, self.width))
            # A CPU's grouped convolution is slow.
            padded = jnp.pad(x, [(0, 0), (_TAPS // 2, _TAPS // 2), (0, 0)])
            mixed = sum(padded[:, i : i + x.shape[1]] * taps[i][None] for i in range(_TAPS))
            return Dense(self.width)(nn.swish(_Norm()(jnp.asarray(mixed), spoken, update)))

        x += sinusoids(x.shape[1], self.width)
        for block in range(self.depth):
            name = f"depthwise_{block}" if block else "depthwise"
            own_convolution = functools.partial(convolution, name=name)
            for part in (feed_forward, attention, own_convolution, feed_forward):
                x += Dropout()(part(_Norm()(x)), train, rate)
        return Dense(_SYMBOLS, name="head")(_Norm()(x)), paddings


class _Deepspeech(nn.Module):
    width: int = 32
    depth: int = 1  # The number of LSTM layers, and of the dense layers after them.

    @nn.compact
    def __call__(
        self, batch: Batch, train: bool, update: bool, rate: float
    ) -> tuple[jax.Array, ...]:
        x, paddings = _FrontEnd(self.width)(batch, train)
        lengths = (paddings == 0).sum(1)
        for _layer in range(self.depth):
            ahead, back = (nn.RNN(nn.OptimizedLSTMCell(self.width // 2)) for _ in range(2))
            x += jnp.asarray(nn.Bidirectional(ahead, back)(_Norm()(x), seq_lengths=lengths))
        for _layer in range(self.depth):
            x += Dropout()(nn.relu(Dense(self.width)(_Norm()(x))), train, rate)
        return Dense(_SYMBOLS, name="head")(_Norm()(x)), paddings


class SmallConformer(Resizable, fsdd.Workload):
    """Like librispeech_conformer: one Conformer block with batch norm, SpecAugment and CTC."""

    model: Any = _Conformer()
    family, width_multiple = "small_conformer", 2
    output_layer, chosen_batch_size, max_allowed_runtime_sec = "head", 16, 600
    target_metric_name = "loss"  # The error rate of so few words is too coarse to count steps by.
    num_train_examples, num_validation_examples = 3072, 512
    step_hint, eval_period_steps = 900, 15


class SmallDeepspeech(SmallConformer):
    """Like librispeech_deepspeech: a residual bidirectional LSTM, with SpecAugment and CTC."""

    model = _Deepspeech()
    family = "small_deepspeech"
