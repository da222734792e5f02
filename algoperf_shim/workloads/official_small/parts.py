"""What several of the small official models share."""

import functools

import flax.linen as nn
import jax
import numpy as np

from ..layers import Dropout

XAVIER = nn.initializers.xavier_uniform()
Dense = functools.partial(nn.Dense, kernel_init=XAVIER)


def sinusoids(length: int, width: int) -> np.ndarray:
    """Returns fixed encodings of the positions, with a leading axis for the batch."""
    angles = np.outer(np.arange(length), np.geomspace(1, 1e-4, width // 2))
    return np.hstack([np.sin(angles), np.cos(angles)])[None].astype(np.float32)


class PreNormBlock(nn.Module):
    """The block of the official ViT, which has biases and GELU, and of wmt, which has neither."""

    is_vit: bool

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        train: bool,
        rate: float,
        *sources: tuple[jax.Array | None, jax.Array | None],
    ) -> jax.Array:
        """It attends to each source, a pair of keys and a mask. `None` for the keys means `x`."""
        for keys, mask in sources:
            attention = nn.MultiHeadAttention(2, use_bias=self.is_vit, kernel_init=XAVIER)
            x += Dropout()(attention(nn.LayerNorm()(x), keys, mask=mask), train, rate)
        hidden = Dense(4 * x.shape[-1])(nn.LayerNorm()(x))
        hidden = nn.gelu(hidden) if self.is_vit else nn.relu(hidden)
        return x + Dropout()(Dense(x.shape[-1])(hidden), train, rate)
