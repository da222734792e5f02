"""An MLP on the 8 × 8 digits that scikit-learn ships (Alpaydin and Kaynak, UCI)."""

import flax.linen as nn
import jax
import numpy as np

from .base import SmallWorkload
from .batches import Batch, Split, cut, shuffled
from .layers import Dropout


class Mlp(nn.Module):
    """This is a ReLU network with two hidden layers."""

    @nn.compact
    def __call__(self, batch: Batch, train: bool, _: bool, dropout_rate: float) -> jax.Array:
        x = batch["inputs"].reshape(len(batch["inputs"]), -1)
        for _layer in range(2):
            x = Dropout()(nn.relu(nn.Dense(128)(x)), train, dropout_rate)
        return nn.Dense(10)(x)


class Workload(SmallWorkload):
    """MLP on 8 × 8 digits; needs no download."""

    model = Mlp()
    output_layer = "Dense_2"
    validation_target_value = test_target_value = 0.96
    num_train_examples = 1197
    num_eval_train_examples = num_validation_examples = num_test_examples = 300
    train_mean, train_stddev = 4.9, 6.0
    default_batch_size, eval_batch_size = 64, 304
    step_hint, eval_period_steps = 1000, 25
    max_allowed_runtime_sec = 180  # Mostly for the compile, on a slow or busy machine.

    def _load(self, *contents: bytes) -> dict[str, Split]:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = (digits.images[..., None] - self.train_mean) / self.train_stddev
        examples = shuffled(
            {"inputs": images.astype(np.float32), "targets": digits.target.astype(np.int32)}
        )
        return cut(examples, self.num_train_examples, self.num_validation_examples)

    def example_batch(self, batch_size: int) -> Batch:
        """Returns a batch of the right shapes and dtypes, for tracing without the data."""
        return {
            "inputs": np.zeros((batch_size, 8, 8, 1), np.float32),
            "targets": np.zeros(batch_size, np.int32),
        }
