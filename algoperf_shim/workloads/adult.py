"""A likeness of criteo1tb: DLRM on the Adult census data (Becker and Kohavi, UCI)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from .. import spec
from .batches import Batch, Split, cut
from .data import DataFile, plain_text
from .layers import Dropout
from .suite import SuiteWorkload

_URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/adult"
_NUMERIC = (0, 2, 4, 10, 11, 12)
# Age, gains, losses and hours are ids as well: their exact values say more than their sizes.
_CATEGORICAL = (0, 1, 3, 5, 6, 7, 8, 9, 10, 11, 12, 13)
_TABLE_ROWS, _WIDTH = 512, 16


class Dlrm(nn.Module):
    """This is a small DLRM, with dot products between all pairs of features."""

    @nn.compact
    def __call__(self, batch: Batch, train: bool, _: bool, dropout_rate: float) -> jax.Array:
        dense, ids = jnp.split(batch["inputs"], [len(_NUMERIC)], axis=1)
        for width in (64, _WIDTH):
            dense = nn.relu(nn.Dense(width)(dense))
        table = self.param("embedding_table", nn.initializers.normal(0.05), (_TABLE_ROWS, _WIDTH))
        features = jnp.concatenate([dense[:, None], table[ids.astype(jnp.int32)]], axis=1)
        pairs = (features @ features.mT)[:, *np.triu_indices(features.shape[1])]
        x = jnp.concatenate([dense, pairs], axis=1)
        for width in (256, 256, 128):
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(1)(Dropout()(x, train, dropout_rate))


def _rows(text: bytes) -> list[tuple[str, ...]]:
    """Parses the rows, without the test file's stray first line and its labels' full stops."""
    lines = (line.removesuffix(".").split(", ") for line in text.decode().splitlines())
    return [tuple(fields) for fields in lines if len(fields) == 15]


class Workload(SuiteWorkload, name="adult"):
    """Like criteo1tb: DLRM on census rows, with ids stored as floats."""

    files = (
        DataFile(
            "adult",
            "adult.data",
            f"{_URL}/adult.data",
            "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
            plain_text,
        ),
        DataFile(
            "adult",
            "adult.test",
            f"{_URL}/adult.test",
            "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
            plain_text,
        ),
    )
    model, output_layer = Dlrm(), "Dense_5"
    target_metric_name, higher_is_better = "loss", False
    loss_type = spec.LossType.SIGMOID_CROSS_ENTROPY
    num_train_examples, num_validation_examples = 38_545, 8192
    num_eval_train_examples = num_test_examples = 2048
    default_batch_size, eval_batch_size = 64, 2048
    step_hint, eval_period_steps = 600, 10  # One pass over the data, as on Criteo.

    def _load(self, *contents: bytes) -> dict[str, Split]:
        # A few people appear twice, and would leak from one split into another.
        unique = {row[:-1]: row for text in contents for row in _rows(text)}
        columns = np.array(list(unique.values())).T
        train = slice(self.num_train_examples)
        dense = np.log1p(columns[list(_NUMERIC)].astype(float))
        dense = (dense - dense[:, train].mean(1, keepdims=True)) / dense[:, train].std(
            1, keepdims=True
        )
        ids, offset = [], 0
        for column in columns[list(_CATEGORICAL)]:  # "?", a missing value, is a category too.
            values, index = np.unique(column, return_inverse=True)
            ids.append(offset + index)
            offset += len(values)
        assert offset <= _TABLE_ROWS
        examples = {
            "inputs": np.vstack([dense, ids]).T.astype(np.float32, order="C"),
            "targets": (columns[-1] == ">50K").astype(np.float32),
        }
        return cut(examples, self.num_train_examples, self.num_validation_examples)

    def example_batch(self, batch_size: int) -> Batch:
        """Returns a batch of the right shapes and dtypes, for tracing without the data."""
        inputs = np.zeros((batch_size, len(_NUMERIC) + len(_CATEGORICAL)), np.float32)
        return {"inputs": inputs, "targets": np.zeros(batch_size, np.float32)}

    def _losses(self, labels: jax.Array, logits: jax.Array, label_smoothing: float) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits[:, 0], labels)  # Criteo's does not smooth.

    def _measure(
        self, logits: spec.Tensor, batch: Batch, params: spec.ParameterContainer
    ) -> dict[str, jax.Array]:
        return {}
