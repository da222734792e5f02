"""The cases that sprint first ran on after its rules were fixed. Do not develop on them."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..batches import Batch
from . import kinds
from .networks import scaled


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
