"""A likeness of imagenet_resnet: a batch-norm ResNet on Fashion-MNIST (Zalando SE)."""

import dataclasses
import functools

import flax.linen as nn
import jax

from .batches import Batch
from .idx import IdxData, idx_files
from .suite import SuiteWorkload

_FILES = idx_files(
    "fashion",
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
    "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
)
_DEBIAN = "/usr/share/datasets/fashion-mnist"  # Its package dataset-fashion-mnist.


class ResNet(nn.Module):
    """This is a ResNet of three blocks with batch norm."""

    width: int = 16

    @nn.compact
    def __call__(self, batch: Batch, train: bool, update_batch_norm: bool, _: object) -> jax.Array:
        conv = functools.partial(nn.Conv, use_bias=False)
        norm = functools.partial(nn.BatchNorm, not update_batch_norm, momentum=0.9)
        x = nn.relu(norm()(conv(self.width, (6, 6), 4)(batch["inputs"])))
        for features, stride in ((self.width, 1), (2 * self.width, 2), (2 * self.width, 1)):
            y = nn.relu(norm()(conv(features, (3, 3), stride)(x)))
            y = norm(scale_init=nn.initializers.zeros)(conv(features, (3, 3))(y))
            x = nn.relu(y + (x if stride == 1 else norm()(conv(features, (1, 1), stride)(x))))
        return nn.Dense(10)(x.mean(axis=(1, 2)))


class Workload(IdxData, SuiteWorkload, name="fashion"):
    """Like imagenet_resnet: batch-norm ResNet on Fashion-MNIST."""

    files = tuple(dataclasses.replace(file, system_dir=_DEBIAN) for file in _FILES)
    model, output_layer = ResNet(), "Dense_0"
    num_train_examples, num_validation_examples = 57_952, 2048
    num_eval_train_examples = num_test_examples = 256
    train_mean, train_stddev = 0.286, 0.353
    default_batch_size, eval_batch_size = 64, 256
    step_hint, eval_period_steps = 800, 12
