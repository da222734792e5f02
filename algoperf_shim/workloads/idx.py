"""The four IDX files in which MNIST and its look-alikes come."""

import numpy as np

from .base import SmallWorkload
from .batches import Batch, Split, cut
from .data import DataFile

_NAMES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


def idx_files(folder: str, base_url: str, *checksums: str) -> tuple[DataFile, ...]:
    """Returns the four IDX files of a data set, given their checksums."""
    pairs = zip(_NAMES, checksums, strict=True)
    return tuple(DataFile(folder, name, f"{base_url}/{name}", sha256) for name, sha256 in pairs)


class IdxData(SmallWorkload):
    """This workload reads IDX files, and validates on the end of the training file."""

    num_test_examples: int

    def _load(self, *contents: bytes) -> dict[str, Split]:
        # The files are verified, so their headers (16 and 8 bytes) hold nothing new.
        pixels = np.concatenate([np.frombuffer(c, np.uint8, offset=16) for c in contents[::2]])
        labels = np.concatenate([np.frombuffer(c, np.uint8, offset=8) for c in contents[1::2]])
        levels = ((np.arange(256) / 255 - self.train_mean) / self.train_stddev).astype(np.float32)
        examples = {
            "inputs": levels[pixels].reshape(-1, 28, 28, 1),
            "targets": labels.astype(np.int32),
        }
        return cut(
            examples, self.num_train_examples, self.num_validation_examples, self.num_test_examples
        )

    def example_batch(self, batch_size: int) -> Batch:
        """Returns a batch of the right shapes and dtypes, for tracing without the data."""
        return {
            "inputs": np.zeros((batch_size, 28, 28, 1), np.float32),
            "targets": np.zeros(batch_size, np.int32),
        }
