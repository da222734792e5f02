"""A likeness of fastmri: a U-Net on slices of the Colin27 head (Holmes et al., MNI)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from .. import spec
from .batches import Batch, Split, shuffled
from .data import DataFile
from .layers import Dropout
from .metrics import ssim
from .suite import SuiteWorkload

SIZE = 32
_SHRINK = 3  # A pixel is the mean of 3 × 3 voxels, so a crop covers about half of the head's width.
# All frequencies up to the first are measured, and this fraction of the rest.
_CENTRE, _KEPT = 2, 0.2
# Axial slabs. Neighbouring slices look alike, so five are left out between any two splits.
SLABS = {
    "train": [*range(5, 45), *range(63, 97), *range(115, 130), *range(144, 160)],
    "validation": [*range(50, 58), *range(102, 110)],
    "test": [*range(135, 139)],
}


class ConvBlock(nn.Module):
    """This block has two convolutions with instance norm, and dropout."""

    features: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool, dropout_rate: float) -> jax.Array:
        for _ in range(2):
            x = nn.Conv(self.features, (3, 3), use_bias=False)(x)
            x = nn.leaky_relu(nn.standardize(x, axis=(1, 2)), 0.2)
        return Dropout()(x, train, dropout_rate)


class UNet(nn.Module):
    """This is a U-Net that halves the resolution twice."""

    @nn.compact
    def __call__(self, batch: Batch, train: bool, _: bool, dropout_rate: float) -> jax.Array:
        x, skips = batch["inputs"][..., None], []
        for features in (8, 16):
            skips.append(ConvBlock(features)(x, train, dropout_rate))
            n, h, w, c = skips[-1].shape
            x = skips[-1].reshape(n, h // 2, 2, w // 2, 2, c).mean(axis=(2, 4))
        x = ConvBlock(32)(x, train, dropout_rate)
        for skip in reversed(skips):
            n, h, w, c = skip.shape
            # A 2 × 2 transposed convolution of stride 2, in the form that a CPU runs fastest.
            x = nn.Dense(4 * c, use_bias=False)(x).reshape(n, h // 2, w // 2, 2, 2, c)
            x = jnp.concatenate([x.swapaxes(2, 3).reshape(skip.shape), skip], axis=-1)
            x = ConvBlock(c)(x, train, dropout_rate)
        return nn.Conv(1, (1, 1))(x)[..., 0]


def _undersampled(volume: np.ndarray, slices: list[int], count: int) -> Split:
    """Returns random crops, each with its own random columns of k-space removed."""
    rng, span = np.random.RandomState(slices[0]), SIZE * _SHRINK
    corners = rng.randint(np.subtract(volume.shape[1:], span), size=(count, 2))
    crops = np.stack(
        [
            volume[slices[i % len(slices)], y : y + span, x : x + span]
            for i, (y, x) in enumerate(corners)
        ]
    )
    targets = (
        sum(
            crops[:, i::_SHRINK, j::_SHRINK].astype(np.float32)
            for i, j in np.ndindex(_SHRINK, _SHRINK)
        )
        / _SHRINK**2
    )
    measured = (abs(np.fft.fftfreq(SIZE, 1 / SIZE)) <= _CENTRE) | (rng.rand(count, 1, SIZE) < _KEPT)
    inputs = abs(np.fft.ifft(np.fft.fft(targets) * measured)).astype(np.float32)
    mean, std = inputs.mean(axis=(1, 2), keepdims=True), inputs.std(axis=(1, 2), keepdims=True) + 1
    return {
        "inputs": (inputs - mean) / std,
        "targets": (targets - mean) / std,
        "mean": mean.ravel(),
        "std": std.ravel(),
        "volume_max": np.full(count, volume.max(), np.float32),
    }


class Workload(SuiteWorkload, name="mri"):
    """Like fastmri: U-Net on MRI slices with simulated undersampling."""

    files = (
        DataFile(
            "mri",
            "ch2.nii.gz",
            "https://raw.githubusercontent.com/neurolabusc/MRIcron/"
            "ac40c6acb2ea15d57ac13311954a2d7a579b8d25/Resources/templates/ch2.nii.gz",
            "707a360b809ba937f6c007231bcf7dc6e2d33657497b254414c9894b6efa5f8c",
        ),
    )
    model, output_layer = UNet(), "Conv_0"
    target_metric_name = "ssim"
    loss_type = spec.LossType.MEAN_ABSOLUTE_ERROR
    num_train_examples, num_validation_examples = 8192, 128
    num_eval_train_examples = num_test_examples = 32
    default_batch_size, eval_batch_size = 8, 32
    step_hint, eval_period_steps = 600, 10

    def _load(self, *contents: bytes) -> dict[str, Split]:
        # The verified file is NIfTI-1: a header of 352 bytes, then one byte a voxel.
        volume = np.frombuffer(contents[0], np.uint8, offset=352).reshape(181, 217, 181)
        sizes = (self.num_train_examples, self.num_validation_examples, self.num_test_examples)
        pairs = zip(SLABS.items(), sizes, strict=True)
        return {name: shuffled(_undersampled(volume, slabs, size)) for (name, slabs), size in pairs}

    def example_batch(self, batch_size: int) -> Batch:
        """Returns a batch of the right shapes and dtypes, for tracing without the data."""
        images, ones = (
            np.zeros((batch_size, SIZE, SIZE), np.float32),
            np.ones(batch_size, np.float32),
        )
        return {"inputs": images, "targets": images, "mean": ones, "std": ones, "volume_max": ones}

    def _losses(self, labels: jax.Array, logits: jax.Array, label_smoothing: float) -> jax.Array:
        return jnp.abs(logits - labels).mean(axis=(1, 2))

    def _measure(
        self, logits: spec.Tensor, batch: Batch, params: spec.ParameterContainer
    ) -> dict[str, jax.Array]:
        mean, std = batch["mean"][:, None, None], batch["std"][:, None, None]
        each = ssim(logits * std + mean, batch["targets"] * std + mean, batch["volume_max"])
        return {"ssim": each @ batch["weights"]}
