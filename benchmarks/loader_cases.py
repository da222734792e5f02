"""Workloads for the slow loader: two small speech models, and a large embedding read once."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from algoperf_shim.workloads import fsdd
from algoperf_shim.workloads.batches import Batch
from algoperf_shim.workloads.layers import Dropout
from algoperf_shim.workloads.zoo import kinds

_WIDTH, _TABLE_ROWS = 32, 2**16


class _FrontEnd(nn.Module):
    """SpecAugment, with two bands and two spans of time masked, and a subsampling by four."""

    @nn.compact
    def __call__(self, batch: Batch, train: bool) -> tuple[jax.Array, jax.Array]:
        x, paddings = batch["inputs"]
        for axis, longest in [(1, 8), (2, 5)] * 2 * train:
            start, length = jax.random.uniform(self.make_rng("dropout"), (2, len(x), 1))
            offset = jnp.arange(x.shape[axis])[None] - start * x.shape[axis]
            x *= jnp.expand_dims((offset < 0) | (offset >= length * longest), 3 - axis)
        for _ in range(2):
            x = nn.relu(nn.Conv(_WIDTH, (3,), 2)(x))
            paddings = paddings[:, ::2]
        return x * (1 - paddings[..., None]), paddings


class _Conformer(nn.Module):
    @nn.compact
    def __call__(
        self, batch: Batch, train: bool, update: bool, rate: float
    ) -> tuple[jax.Array, ...]:
        x, paddings = _FrontEnd()(batch, train)
        spoken = paddings[..., None] == 0

        def feed_forward(x: jax.Array) -> jax.Array:
            return nn.Dense(_WIDTH)(nn.swish(nn.Dense(2 * _WIDTH)(nn.LayerNorm()(x)))) / 2

        def attention(x: jax.Array) -> jax.Array:
            return nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=spoken.mT[:, None])

        def convolution(x: jax.Array) -> jax.Array:
            x = nn.glu(nn.Dense(2 * _WIDTH)(nn.LayerNorm()(x))) * spoken
            taps = self.param("depthwise", nn.initializers.lecun_normal(), (5, 1, _WIDTH))
            padded = jnp.pad(x, [(0, 0), (2, 2), (0, 0)])  # A CPU's grouped convolution is slow.
            x = sum(padded[:, i : i + x.shape[1]] * taps[i][None] for i in range(5))
            return nn.Dense(_WIDTH)(
                nn.swish(nn.BatchNorm(not update, momentum=0.9)(x, mask=spoken))
            )

        for part in (feed_forward, attention, convolution, feed_forward):
            x += Dropout()(part(x), train, rate)
        return nn.Dense(11, name="head")(nn.LayerNorm()(x)), paddings


class _Deepspeech(nn.Module):
    @nn.compact
    def __call__(
        self, batch: Batch, train: bool, update: bool, rate: float
    ) -> tuple[jax.Array, ...]:
        x, paddings = _FrontEnd()(batch, train)

        def normalised(x: jax.Array) -> jax.Array:
            return nn.BatchNorm(not update, momentum=0.9)(x, mask=paddings[..., None] == 0)

        directions = (nn.RNN(nn.OptimizedLSTMCell(_WIDTH // 2)) for _ in range(2))
        x += nn.Bidirectional(*directions)(normalised(x))
        x += Dropout()(normalised(nn.relu(nn.Dense(_WIDTH)(x))), train, rate)
        return nn.Dense(11, name="head")(nn.LayerNorm()(x)), paddings


class Conformer(fsdd.Workload):
    """A small Conformer with 96 batches to an epoch, so that a run takes several epochs."""

    model = _Conformer()
    output_layer = "head"
    num_train_examples = 3072
    num_validation_examples = 1024
    eval_batch_size = 1024
    step_hint, eval_period_steps = 1000, 20


class Deepspeech(Conformer):
    """A small DeepSpeech on the same data as the Conformer."""

    model = _Deepspeech()


class _Crossed(nn.Module):
    """It looks up the last word, and hashes of the last two and of all three."""

    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        words = batch["inputs"][:, ::-1].astype(jnp.uint32) + 1
        ids = jnp.cumsum(words * jnp.array([[1, 2654435761, 805459861]], jnp.uint32), 1)
        table = nn.Embed(_TABLE_ROWS, 8, embedding_init=nn.initializers.normal(0.01))
        x = nn.relu(nn.Dense(48)(table(ids % _TABLE_ROWS).reshape(len(ids), -1)))
        return nn.Dense(kinds.COMMON_WORDS, name="head")(x)


class ReadOnce(kinds.Words):
    """A large embedding in which, as on Criteo, most rows belong to a single example."""

    model = _Crossed()
    chosen_batch_size = 256
    step_hint = 480
