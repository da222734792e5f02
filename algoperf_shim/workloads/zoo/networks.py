"""The networks that several of the zoo's cases share."""

from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..batches import Batch
from .kinds import CONTEXT, SYMBOLS

Initializer = nn.initializers.Initializer


def scaled(gain: float) -> Initializer:
    """Returns flax's default initialiser, with its deviation multiplied by a gain."""
    return nn.initializers.variance_scaling(gain**2, "fan_in", "truncated_normal")


class Mlp(nn.Module):
    """This is a fully connected network, with layer norm if it is `normalised`."""

    widths: Sequence[int]
    outputs: Sequence[int] = (10,)
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    gain: float = 1.0
    normalised: bool = False

    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        x = batch["inputs"].reshape(len(batch["inputs"]), -1)
        for width in self.widths:
            x = nn.Dense(width, kernel_init=scaled(self.gain))(x)
            x = self.activation(nn.LayerNorm()(x) if self.normalised else x)
        return nn.DenseGeneral(self.outputs, kernel_init=scaled(self.gain), name="head")(x)


class PostNormDecoder(nn.Module):
    """This is a post-norm decoder whose matrices start with a deviation of 0.02, as in BERT."""

    width: int = 32

    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        init, mask = nn.initializers.normal(0.02), jnp.tri(CONTEXT, dtype=bool)[None, None]
        x = nn.Embed(SYMBOLS, self.width, embedding_init=init)(batch["inputs"])
        x += nn.Embed(CONTEXT, self.width, embedding_init=init)(jnp.arange(CONTEXT))[None]
        x = nn.LayerNorm()(x)
        for _layer in range(2):
            x = nn.LayerNorm()(x + nn.MultiHeadAttention(2, kernel_init=init)(x, mask=mask))
            hidden = nn.gelu(nn.Dense(2 * self.width, kernel_init=init)(x))
            x = nn.LayerNorm()(x + nn.Dense(self.width, kernel_init=init)(hidden))
        return nn.Dense(SYMBOLS, kernel_init=init, name="head")(x)
