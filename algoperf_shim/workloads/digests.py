"""A digest of the data that a workload trains and evaluates on."""

import contextlib
import copy
import hashlib
import itertools
import math
import threading
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np

from .. import spec
from .base import SmallWorkload
from .batches import Batch
from .corpora.own_text import OwnText
from .own.dataset import Dataset
from .own.made import MadeWorkload
from .own.stream_digest import stable_digest

# How much of each of its queues is read from a workload that keeps its data to itself.
_BATCH_SIZE, _MOST_BATCHES, _MOST_BYTES = 64, 64, 2**27
_PATIENCE_SEC = 60


def data_digest(workload: spec.Workload, data_dir: str | None) -> str:
    """Returns a hex digest of the data as it is now, which is equal wherever the data is equal.

    It says nothing of the model, nor of the code that turns a verified file into examples.
    """
    if isinstance(workload, MadeWorkload):
        return _of_dataset(workload.dataset)
    if isinstance(workload, OwnText):
        return _of_arrays(workload.splits(data_dir))
    if isinstance(workload, SmallWorkload):
        checksums = [file.sha256 for file in workload.files]
        if workload.is_ours():
            return _joined(checksums)
        if type(workload)._build_input_queue is SmallWorkload._build_input_queue:
            splits = copy.copy(workload).splits(data_dir or "")  # A copy loads them anew.
            return _joined([*checksums, _of_arrays(splits)])
        return _of_queues(workload, data_dir or "")
    return _of_queues(workload, str(Path(data_dir or "~/data").expanduser()))


def _joined(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _of_arrays(tree: object) -> str:
    """Digests the place, the dtype, the shape and every byte of each array."""
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = np.ascontiguousarray(leaf)
        digest.update(f"{jax.tree_util.keystr(path)} {array.dtype} {array.shape}".encode())
        if not array.dtype.hasobject:  # The bytes of such an array are addresses.
            digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _of_dataset(dataset: Dataset) -> str:
    digests = dict(dataset.digests)
    if dataset.stream:
        training = stable_digest(dataset.stream)
        digests["train"] = training.digest
        if dataset.held_out and training.part != "examples":
            digests["validation"] = ""  # It was cut from one reading, and varies as they do.
    return _joined(
        f"{name} {digests[name] if name in digests else _of_arrays(split)}"
        for name, split in dataset.splits.items()
    )


def _of_queues(workload: spec.Workload, data_dir: str) -> str:
    """Digests the start of the training and validation queues. One that fails is left out."""
    digests = {"train": "", "validation": ""}
    given_up = threading.Event()

    def read_both() -> None:
        for split in digests:
            # If the failure matters, the trial meets it too, and reports it.
            with contextlib.suppress(Exception, SystemExit):
                first = _read_queue(workload, split, data_dir, given_up)
                second = _read_queue(workload, split, data_dir, given_up)
                agreed = (own for own, other in zip(first, second, strict=True) if own == other)
                digests[split] = next(agreed, "")

    # A queue may block for ever, and only a daemon thread can be left behind.
    reader = threading.Thread(target=read_both, daemon=True)
    reader.start()
    reader.join(timeout=_PATIENCE_SEC)
    result = _joined(f"{split} {digest}" for split, digest in digests.items())
    given_up.set()
    return result


def _read_queue(
    workload: spec.Workload, split: str, data_dir: str, given_up: threading.Event
) -> tuple[str, str]:
    """Returns a digest of the first batches, and one of their targets alone."""
    count = _MOST_BATCHES
    if split == "validation":
        count = min(count, math.ceil(workload.num_validation_examples / _BATCH_SIZE))
    queue = copy.copy(workload)._build_input_queue(
        jax.random.PRNGKey(0), split, data_dir, global_batch_size=_BATCH_SIZE
    )
    batches: list[Batch] = []
    size = 0
    for batch in itertools.islice(queue, count):
        batches.append(jax.tree.map(np.array, batch))  # A loader may fill the same buffer again.
        size += sum(leaf.nbytes for leaf in jax.tree.leaves(batches[-1]))
        if size > _MOST_BYTES or given_up.is_set():
            break
    return _of_arrays(batches), _of_arrays([batch.get("targets") for batch in batches])
