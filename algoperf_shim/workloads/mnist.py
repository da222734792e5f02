"""The official runner's development model on MNIST (LeCun, Cortes and Burges)."""

import flax.linen as nn
import jax

from .batches import Batch
from .idx import IdxData, idx_files


class SigmoidMlp(nn.Module):
    """This is the official development model, with one sigmoid layer of 128 units."""

    @nn.compact
    def __call__(self, batch: Batch, *_: object) -> jax.Array:
        hidden = nn.sigmoid(nn.Dense(128)(batch["inputs"].reshape(-1, 784)))
        return nn.Dense(10)(hidden)


class Workload(IdxData):
    """The official 784-128-10 sigmoid model on MNIST."""

    files = idx_files(
        "mnist",
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    )
    model = SigmoidMlp()
    output_layer = "Dense_1"
    validation_target_value = test_target_value = 0.97
    num_train_examples = 50_000
    num_eval_train_examples = num_validation_examples = num_test_examples = 10_000
    train_mean, train_stddev = 0.1307, 0.3081
    default_batch_size, eval_batch_size = 16, 10_000
    # Ten epochs, like the official hint of 7,813, but at the batch size that submissions ask for.
    step_hint, eval_period_steps = 31_250, 1000
    max_allowed_runtime_sec = 60
