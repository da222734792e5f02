"""The zoo's cases for development, as opposed to the held-out ones."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ..batches import Batch, Split
from . import kinds
from .networks import Mlp, PostNormDecoder, scaled


class Plain(kinds.Clothes):
    """A ReLU network without normalisation, for one pass."""

    model = Mlp((64, 64))


class TinyBatch(kinds.Digits):
    """A GELU network on batches of 4."""

    model, chosen_batch_size, step_hint = Mlp((48, 48), activation=nn.gelu), 4, 1200


class Deep(kinds.Digits):
    """Twelve ReLU layers of width 24, with He's initialisation and no shortcuts."""

    model = Mlp((24,) * 12, gain=2**0.5)


class LargeInit(kinds.Clothes):
    """A tanh network whose weights start four times as large as usual, on batches of 256."""

    model, chosen_batch_size = Mlp((48, 48, 48), activation=nn.tanh, gain=4), 256


class ManyEpochs(kinds.Clothes):
    """A layer-norm network on 2,000 pictures, for 19 epochs. It is judged by its accuracy."""

    model, num_train_examples = Mlp((64, 64), normalised=True), 2000
    target_metric_name, higher_is_better = "accuracy", True
    validation_target_value = test_target_value = 2.0


class Autoencoder(kinds.Pictures):
    """A tanh autoencoder with a code of 8 numbers."""

    model = Mlp((64, 32, 8, 32, 64), (kinds.SIDE, kinds.SIDE), nn.tanh)


class PostNorm(kinds.Characters):
    """A post-norm decoder with a small initialisation."""

    model, chosen_batch_size = PostNormDecoder(), 16


class _Lstm(nn.Module):
    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        x = nn.RNN(nn.OptimizedLSTMCell(48))(nn.Embed(kinds.SYMBOLS, 24)(batch["inputs"]))
        return nn.Dense(kinds.SYMBOLS, name="head")(x)


class Lstm(kinds.Characters):
    """A recurrent model of characters."""

    model, chosen_batch_size = _Lstm(), 16


class _NextWord(nn.Module):
    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        x = nn.Embed(kinds.WORDS, 16, embedding_init=nn.initializers.normal(1))(batch["inputs"])
        x = nn.relu(nn.Dense(48)(x.reshape(len(x), -1)))
        return nn.Dense(kinds.COMMON_WORDS, name="head")(x)


class LargeTable(kinds.Words):
    """An embedding of 8,192 words that starts with a deviation of 1, as PyTorch's does."""

    model, chosen_batch_size = _NextWord(), 256


class _Siren(nn.Module):
    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        x, small = jnp.sin(30 * nn.Dense(48, kernel_init=scaled(0.4))(batch["inputs"])), 2**0.5 / 30
        for _layer in range(2):
            x = jnp.sin(30 * nn.Dense(48, kernel_init=scaled(small))(x))
        return nn.Dense(3, kernel_init=scaled(small), name="head")(x)


class Siren(kinds.Voxels):
    """Sine layers that multiply their tiny weights by 30 (arXiv 2006.09661), on batches of 512."""

    model, chosen_batch_size = _Siren(), 512


class _Tabular(nn.Module):
    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        x = nn.Embed(256, 8, embedding_init=nn.initializers.normal(0.01))(batch["inputs"])
        return Mlp((48, 48), (2,), gain=0.3)({"inputs": x})


class RawTargets(kinds.Census):
    """Small weights that must grow, since the targets are near 40."""

    model = _Tabular()


class Wide(kinds.Digits):
    """Two ReLU layers of width 256, on batches of 128."""

    model, chosen_batch_size, step_hint = Mlp((256, 256), gain=2**0.5), 128, 480


class Student(kinds.Teacher):
    """A tanh network that can fit its teacher exactly, so that its loss falls towards 0."""

    model = Mlp((48, 48), (4,), nn.tanh)


class PostNormLong(PostNorm):
    """The post-norm decoder, for ten times as many steps."""

    step_hint = 6000


class AutoencoderLong(Autoencoder):
    """The autoencoder, for ten times as many steps."""

    step_hint = 6000


class _Gated(nn.Module):
    """Pre-norm with RMSNorm, a gated MLP, no biases, and a head tied to the embedding."""

    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        init, mask = nn.initializers.normal(0.02), jnp.tri(kinds.CONTEXT, dtype=bool)[None, None]
        table = nn.Embed(kinds.SYMBOLS, 32, embedding_init=init)
        x = table(batch["inputs"])
        x += nn.Embed(kinds.CONTEXT, 32, embedding_init=init)(jnp.arange(kinds.CONTEXT))[None]
        for _layer in range(2):
            attention = nn.MultiHeadAttention(2, use_bias=False, kernel_init=init)
            x += attention(nn.RMSNorm()(x), mask=mask)
            gate, value = jnp.split(nn.Dense(128, False, kernel_init=init)(nn.RMSNorm()(x)), 2, -1)
            x += nn.Dense(32, False, kernel_init=nn.initializers.normal(0.01))(
                nn.silu(gate) * value
            )
        return table.attend(nn.RMSNorm()(x))


class Gated(kinds.Pronunciations):
    """A pre-norm decoder with a small initialisation and a tied head."""

    model, chosen_batch_size = _Gated(), 16


class GatedLong(Gated):
    """The pre-norm decoder, for ten times as many steps."""

    step_hint = 6000


class _Gru(nn.Module):
    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        states = jnp.asarray(nn.RNN(nn.GRUCell(40))(batch["inputs"]))
        return nn.Dense(10, name="head")(states[:, -1])


class Gru(kinds.Digits):
    """A recurrent model that reads a digit row by row, on batches of 16."""

    model, chosen_batch_size = _Gru(), 16
    num_validation_examples = eval_batch_size = 2048


class _ConvNet(nn.Module):
    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        x = batch["inputs"][..., None]
        for features in (12, 24):
            x = nn.relu(nn.Conv(features, (3, 3), 2, kernel_init=scaled(2))(x))
        return nn.Dense(10, name="head")(nn.relu(nn.Dense(32)(x.reshape(len(x), -1))))


class ConvNet(kinds.Clothes):
    """Convolutions with large weights and no normalisation, for five epochs of 8,000 pictures."""

    model, num_train_examples = _ConvNet(), 8000
    num_validation_examples = eval_batch_size = 2048


class _Inpainter(nn.Module):
    @nn.compact
    def __call__(self, batch: Batch, train: bool, update_batch_norm: bool, _: object) -> jax.Array:
        upper_half = batch["inputs"][:, : kinds.SIDE // 2]
        x = nn.Dense(48)(upper_half.reshape(len(upper_half), -1))
        for _block in range(3):
            hidden = nn.BatchNorm(not update_batch_norm, momentum=0.9)(nn.Dense(48)(x))
            x += nn.Dense(48, kernel_init=nn.initializers.zeros)(nn.relu(hidden))
        return nn.DenseGeneral((kinds.SIDE, kinds.SIDE), name="head")(x)


class Inpainting(kinds.Pictures):
    """A residual batch-norm regression from half of a picture to all of it, on batches of 256."""

    model, chosen_batch_size = _Inpainter(), 256


class _Mixer(nn.Module):
    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        x = nn.Dense(24)(batch["inputs"].reshape(-1, kinds.SIDE // 2, 2 * kinds.SIDE))
        for _layer in range(2):
            x += nn.Dense(x.shape[1])(nn.gelu(nn.Dense(16)(nn.LayerNorm()(x).mT))).mT
            x += nn.Dense(24)(nn.gelu(nn.Dense(48)(nn.LayerNorm()(x))))
        return nn.Dense(10, name="head")(nn.LayerNorm()(x).mean(1))


class MixerLong(kinds.Clothes):
    """An MLP-Mixer on strips of a picture, for 6,000 steps on batches of 32."""

    model, chosen_batch_size, step_hint = _Mixer(), 32, 6000


class _Denoiser(nn.Module):
    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        pixels = batch["inputs"].reshape(len(batch["inputs"]), -1)
        level = nn.silu(nn.Dense(16)(jnp.std(jnp.diff(pixels), 1, keepdims=True)))
        x = nn.Dense(64)(pixels)
        for _block in range(2):
            gain, shift = jnp.split(nn.Dense(128, kernel_init=nn.initializers.zeros)(level), 2, -1)
            y = nn.LayerNorm(use_bias=False, use_scale=False)(x) * (1 + gain) + shift
            x += nn.Dense(64)(nn.silu(nn.Dense(64)(y)))
        zeros = nn.initializers.zeros
        return nn.DenseGeneral((kinds.SIDE, kinds.SIDE), kernel_init=zeros, name="head")(x)


class Denoiser(kinds.Pictures):
    """A denoiser for noise of varying strength, with adaptive layer norm and a head of zeros."""

    model = _Denoiser()

    def _examples(self, *contents: bytes) -> Split:
        clean, rng = super()._examples(*contents)["targets"], np.random.RandomState(0)
        noise = rng.rand(len(clean), 1, 1) * rng.standard_normal(clean.shape)
        return {"inputs": clean + noise.astype(np.float32), "targets": clean}
