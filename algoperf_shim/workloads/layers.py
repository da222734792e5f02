"""Layers that the small models share."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Dropout(nn.Module):
    """This dropout takes a traced rate, as the official models' does and flax's does not."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool, rate: float) -> jax.Array:
        if not train or (isinstance(rate, (int, float)) and rate == 0):
            return x
        keep = jax.random.bernoulli(self.make_rng("dropout"), 1 - rate, x.shape)
        return jnp.where(keep, x / (1 - rate), 0)


class TransformerBlock(nn.Module):
    """This block has pre-norm self-attention, cross-attention if there is a memory, and an MLP."""

    heads: int
    decode: bool = False  # Self-attention caches its keys and values.

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        mask: jax.Array | None,
        train: bool,
        dropout_rate: float,
        memory: jax.Array | None = None,
        memory_mask: jax.Array | None = None,
    ) -> jax.Array:
        def attend(keys: jax.Array | None, mask: jax.Array | None) -> jax.Array:
            cached = self.decode and keys is None
            attention = nn.MultiHeadDotProductAttention(self.heads, use_bias=False, decode=cached)
            return Dropout()(attention(nn.LayerNorm()(x), keys, mask=mask), train, dropout_rate)

        x += attend(None, mask)
        if memory is not None:
            x += attend(memory, memory_mask)
        hidden = nn.relu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x)))
        return x + Dropout()(nn.Dense(x.shape[-1])(hidden), train, dropout_rate)
