"""The official Conformer and DeepSpeech, made small."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from .. import fsdd
from ..batches import Batch
from ..layers import Dropout
from .parts import XAVIER, Dense, sinusoids

_WIDTH, _TAPS, _SYMBOLS = 32, 5, 11


class _Norm(nn.Module):
    """Layer norm, or batch norm over the frames that are `spoken`. The stored gain is less 1."""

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

    @nn.compact
    def __call__(self, batch: Batch, train: bool) -> tuple[jax.Array, jax.Array]:
        x, paddings = batch["inputs"]
        if train:
            draws = jax.random.uniform(self.make_rng("dropout"), (4, 2, len(x), 1))
            for (start, length), (axis, longest) in zip(draws, [(1, 8), (2, 5)] * 2, strict=True):
                offset = jnp.arange(x.shape[axis])[None] - start * x.shape[axis]
                x *= jnp.expand_dims((offset < 0) | (offset >= length * longest), 3 - axis)
        for _ in range(2):
            x, paddings = nn.relu(nn.Conv(_WIDTH, (3,), 2, kernel_init=XAVIER)(x)), paddings[:, ::2]
        return x * (1 - paddings[..., None]), paddings


class _Conformer(nn.Module):
    @nn.compact
    def __call__(
        self, batch: Batch, train: bool, update: bool, rate: float
    ) -> tuple[jax.Array, ...]:
        x, paddings = _FrontEnd()(batch, train)
        spoken = paddings[..., None] == 0

        def feed_forward(x: jax.Array) -> jax.Array:
            return Dense(_WIDTH)(nn.swish(Dense(2 * _WIDTH)(x))) / 2

        def attention(x: jax.Array) -> jax.Array:
            return nn.MultiHeadAttention(2, kernel_init=XAVIER)(x, mask=spoken.mT[:, None])

        def convolution(x: jax.Array) -> jax.Array:
            x = nn.glu(Dense(2 * _WIDTH)(x)) * spoken
            taps = self.param("depthwise", XAVIER, (_TAPS, 1, _WIDTH))
            # A CPU's grouped convolution is slow.
            padded = jnp.pad(x, [(0, 0), (_TAPS // 2, _TAPS // 2), (0, 0)])
            mixed = sum(padded[:, i : i + x.shape[1]] * taps[i][None] for i in range(_TAPS))
            return Dense(_WIDTH)(nn.swish(_Norm()(jnp.asarray(mixed), spoken, update)))

        x += sinusoids(x.shape[1], _WIDTH)
        for part in (feed_forward, attention, convolution, feed_forward):
            x += Dropout()(part(_Norm()(x)), train, rate)
        return Dense(_SYMBOLS, name="head")(_Norm()(x)), paddings


class _Deepspeech(nn.Module):
    @nn.compact
    def __call__(
        self, batch: Batch, train: bool, update: bool, rate: float
    ) -> tuple[jax.Array, ...]:
        x, paddings = _FrontEnd()(batch, train)
        ahead, back = (nn.RNN(nn.OptimizedLSTMCell(_WIDTH // 2)) for _ in range(2))
        lengths = (paddings == 0).sum(1)
        x += jnp.asarray(nn.Bidirectional(ahead, back)(_Norm()(x), seq_lengths=lengths))
        x += Dropout()(nn.relu(Dense(_WIDTH)(_Norm()(x))), train, rate)
        return Dense(_SYMBOLS, name="head")(_Norm()(x)), paddings


class SmallConformer(fsdd.Workload):
    """Like librispeech_conformer: one Conformer block with batch norm, SpecAugment and CTC."""

    model: nn.Module = _Conformer()  # type: ignore[assignment]
    output_layer, chosen_batch_size, max_allowed_runtime_sec = "head", 16, 600
    target_metric_name = "loss"  # The error rate of so few words is too coarse to count steps by.
    num_train_examples, num_validation_examples = 3072, 512
    step_hint, eval_period_steps = 900, 15


class SmallDeepspeech(SmallConformer):
    """Like librispeech_deepspeech: a residual bidirectional LSTM, with SpecAugment and CTC."""

    model = _Deepspeech()
