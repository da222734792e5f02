"""The official ResNet, ViT and U-Net, made small."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ... import spec
from .. import mri
from ..batches import Batch, Split
from ..layers import Dropout
from ..zoo.kinds import SIDE, Clothes
from .parts import PreNormBlock, sinusoids
from .resizable import Resizable

_CLASSES = 10


class _Photos(Resizable, Clothes):
    """As on ImageNet, a run repeats its data with random crops and flips, and accuracy counts."""

    target_metric_name, higher_is_better = "accuracy", True
    num_train_examples, eval_batch_size = 2048, 256
    chosen_batch_size = 32

    def _augment(self, examples: Split, rng: np.random.RandomState) -> Split:
        count = len(examples["inputs"])
        padded = np.pad(examples["inputs"], [(0, 0), (1, 1), (1, 1)], "edge")
        crops = np.lib.stride_tricks.sliding_window_view(padded, (SIDE, SIDE), (1, 2))
        chosen = crops[np.arange(count), *rng.randint(3, size=(2, count))]
        flipped = np.where(rng.rand(count, 1, 1) < 0.5, chosen, chosen[..., ::-1])
        return {**examples, "inputs": flipped}


class _ResNet(nn.Module):
    width: int = 16  # Of the first block. The later ones have twice as many channels.
    depth: int = 3

    @nn.compact
    def __call__(self, batch: Batch, train: bool, update_batch_norm: bool, _: object) -> jax.Array:
        conv = functools.partial(nn.Conv, use_bias=False)
        norm = functools.partial(nn.BatchNorm, not update_batch_norm, momentum=0.9)
        x = nn.relu(norm()(conv(self.width, (5, 5), 3, "VALID")(batch["inputs"][..., None])))
        for block in range(self.depth):
            width = self.width if block == 0 else 2 * self.width
            stride = 2 if block == 1 else 1
            y = nn.relu(norm()(conv(width, (1, 1))(x)))
            y = nn.relu(norm()(conv(width, (3, 3), stride)(y)))
            y = norm(scale_init=nn.initializers.zeros)(conv(4 * width, (1, 1))(y))
            shortcut = x if x.shape == y.shape else norm()(conv(4 * width, (1, 1), stride)(x))
            x = nn.relu(shortcut + y)
        return nn.Dense(_CLASSES, kernel_init=nn.initializers.normal(0.01))(x.mean((1, 2)))


class SmallResnet(_Photos):
    """Like imagenet_resnet: bottleneck blocks with batch norm, for 12 epochs of 2,048 pictures."""

    model, step_hint = _ResNet(), 780
    family = "small_resnet"


class SmallResnetLong(SmallResnet):
    """The same ResNet, for 47 epochs."""

    step_hint = 3000
    family = "small_resnet_examples96000"


class _Vit(nn.Module):
    width: int = 32
    depth: int = 2

    @nn.compact
    def __call__(self, batch: Batch, train: bool, _: bool, rate: float) -> jax.Array:
        x = nn.Conv(self.width, (5, 5), 5, name="conv_patch_extract")(batch["inputs"][..., None])
        rows, columns = np.indices(x.shape[1:3]).reshape(2, -1)
        encodings = sinusoids(x.shape[1], self.width // 2)
        x = x.reshape(len(x), -1, self.width)
        x += np.dstack([encodings[:, rows], encodings[:, columns]])
        for _layer in range(self.depth):
            x = PreNormBlock(is_vit=True)(x, train, rate, (None, None))
        x = nn.tanh(nn.Dense(self.width, name="pre_logits")(nn.LayerNorm()(x).mean(1)))
        return nn.Dense(_CLASSES, kernel_init=nn.initializers.zeros, name="head")(x)


class SmallVit(_Photos):
    """Like imagenet_vit: a ViT whose head starts at zero, with mixup, for 5 epochs of 8,192."""

    model, num_train_examples, step_hint = _Vit(), 8192, 1200
    family, width_multiple = "small_vit", 4
    example = Clothes.example[0], np.zeros(_CLASSES, np.float32)

    def _examples(self, *contents: bytes) -> Split:
        examples = super()._examples(*contents)
        return {**examples, "targets": np.eye(_CLASSES, dtype=np.float32)[examples["targets"]]}

    def _augment(self, examples: Split, rng: np.random.RandomState) -> Split:
        own, share = super()._augment(examples, rng), np.float32(rng.beta(0.2, 0.2))
        return {name: share * x + (1 - share) * np.roll(x, 1, 0) for name, x in own.items()}

    def _losses(self, labels: jax.Array, logits: jax.Array, label_smoothing: float) -> jax.Array:
        return optax.softmax_cross_entropy(logits, optax.smooth_labels(labels, label_smoothing))

    def _measure(
        self, logits: spec.Tensor, batch: Batch, params: spec.ParameterContainer
    ) -> dict[str, jax.Array]:
        return super()._measure(logits, {**batch, "targets": batch["targets"].argmax(-1)}, params)


class _UNet(nn.Module):
    width: int = 8  # The channels at full resolution.
    depth: int = 1  # How often the resolution is halved.

    @nn.compact
    def __call__(self, batch: Batch, train: bool, _: bool, rate: float) -> jax.Array:
        def activated(x: jax.Array) -> jax.Array:
            return nn.leaky_relu(nn.standardize(x, axis=(1, 2)), 0.2)

        def block(x: jax.Array, width: int) -> jax.Array:
            for _layer in range(2):
                x = Dropout()(activated(nn.Conv(width, (3, 3), use_bias=False)(x)), train, rate)
            return x

        x = block(batch["inputs"][..., None], self.width)
        skips = []
        for _level in range(self.depth):
            skips.append(x)
            n, h, w, c = x.shape
            x = block(x.reshape(n, h // 2, 2, w // 2, 2, c).mean((2, 4)), 2 * c)
        for skip in reversed(skips):
            n, h, w, c = skip.shape
            # A 2 × 2 transposed convolution of stride 2, in the form that a CPU runs fastest.
            x = nn.Dense(4 * c, use_bias=False)(x).reshape(n, h // 2, w // 2, 2, 2, c)
            x = jnp.concatenate([activated(x.swapaxes(2, 3).reshape(skip.shape)), skip], -1)
            x = block(x, c)
        return nn.Conv(1, (1, 1), name="head")(x)[..., 0]


class SmallFastmri(Resizable, mri.Workload):
    """Like fastmri: a U-Net with instance norm and no gains, under the mean absolute error."""

    model = _UNet()  # type: ignore[assignment]
    family = "small_fastmri"
    max_depth = 4  # One more would leave a single pixel, which instance norm sets to zero.
    output_layer, chosen_batch_size, max_allowed_runtime_sec = "head", 4, 600
    num_validation_examples = 64
