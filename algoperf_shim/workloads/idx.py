"""The four IDX files in which MNIST and its look-alikes come."""

import numpy as np

from .batches import Split
from .data import DataFile

_NAMES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


def idx_files(folder: str, base_url: str, *checksums: str) -> tuple[DataFile, ...]:
    pairs = zip(_NAMES, checksums, strict=True)
    return tuple(DataFile(folder, name, f"{base_url}/{name}", sha256) for name, sha256 in pairs)


def read_idx(images: bytes, labels: bytes, mean: float, stddev: float) -> Split:
    """The files are verified, so their headers (16 and 8 bytes) hold nothing new."""
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28, 1)
    return {
        "inputs": (pixels.astype(np.float32) / 255 - mean) / stddev,
        "targets": np.frombuffer(labels, np.uint8, offset=8).astype(np.int32),
    }
