"""The zoo's held-out cases. Do not develop an optimizer on them."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..batches import Batch
from . import kinds
from .networks import scaled


class _Dense(nn.Module):
    @nn.compact
    def __call__(self, batch: Batch, train: bool, update_batch_norm: bool, _: object) -> jax.Array:
        x = nn.Dense(32)(batch["inputs"].reshape(len(batch["inputs"]), -1))
        for _layer in range(4):
            active = nn.relu(nn.BatchNorm(not update_batch_norm, momentum=0.9)(x))
            x = jnp.hstack([x, nn.Dense(16, False, kernel_init=scaled(2**0.5))(active)])
        x = nn.relu(nn.BatchNorm(not update_batch_norm, momentum=0.9)(x))
        return nn.Dense(10, name="head")(x)


class DenseNet(kinds.Digits):
    """Batch-norm layers that each see all earlier ones, on batches of 32."""

    model, chosen_batch_size = _Dense(), 32


class _Dilated(nn.Module):
    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        x = nn.Embed(kinds.SYMBOLS, 32)(batch["inputs"])
        for gap in (1, 2, 4):
            both = jnp.dstack([x, jnp.pad(x, [(0, 0), (gap, 0), (0, 0)])[:, :-gap]])
            x += nn.Dense(32)(nn.tanh(nn.Dense(32)(both)) * nn.sigmoid(nn.Dense(32)(both)))
        return nn.Dense(kinds.SYMBOLS, name="head")(nn.relu(x))


class Dilated(kinds.Pronunciations):
    """Gated causal convolutions of growing dilation, without normalisation, as in WaveNet."""

    model, chosen_batch_size = _Dilated(), 16


class _Experts(nn.Module):
    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        x = nn.Dense(48)(batch["inputs"].reshape(len(batch["inputs"]), -1))
        for _layer in range(2):
            y = nn.RMSNorm()(x)
            shares = nn.softmax(nn.Dense(4, kernel_init=scaled(0.1))(y))
            hidden = nn.silu(nn.DenseGeneral((4, 24))(y)) * shares[..., None]
            x += nn.DenseGeneral(48, (-2, -1))(hidden)
        return nn.Dense(10, name="head")(nn.RMSNorm()(x))


class Experts(kinds.Clothes):
    """Two soft mixtures of four experts, on batches of 128."""

    model, chosen_batch_size = _Experts(), 128
