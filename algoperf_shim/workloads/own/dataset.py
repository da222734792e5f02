"""A user's data, cut into the splits of a workload."""

import dataclasses
import logging
import numbers

import jax
import numpy as np

from ...errors import ShimError
from ..batches import Split, shuffled, size_of, take
from .sources import Stream, as_split, check_alike, is_arrays, whole

_LOG = logging.getLogger(__name__)
_HEAD_EXAMPLES, _HEAD_BYTES = 10_000, 2**28  # How much of a stream is read ahead.


@dataclasses.dataclass(frozen=True)
class Dataset:
    splits: dict[str, Split]  # Of a stream, "train" holds only the start.
    stream: Stream | None = None
    held_out: int = 0  # The examples at the start of the stream that are for validation.
    batch_size: int | None = None  # The stream's own.


def read_dataset(data: object, validation: object, test: object) -> Dataset:
    stream, batch_size, held_out = None, None, 0
    if is_arrays(data):
        examples = as_split(data, "data")
    else:
        stream = Stream(data, "data")
        examples, batch_size, _ = stream.head(_HEAD_EXAMPLES, _HEAD_BYTES)
    if isinstance(validation, numbers.Real):
        held_out = _count(float(validation), size_of(examples))
        if stream:
            _LOG.warning(
                "The first %d examples of data are held out. If it shuffles or repeats them, they "
                "are trained on too; pass validation= to be sure.",
                held_out,
            )
        else:
            examples = shuffled(examples)
        splits = {
            "train": take(examples, slice(held_out, None)),
            "validation": take(examples, slice(held_out)),
        }
    else:
        splits = {"train": examples, "validation": whole(validation, "validation")}
    if test is not None:
        splits["test"] = whole(test, "test")
    for name, split in splits.items():
        _check(split, examples, name)
    return Dataset(splits, stream, held_out, batch_size)


def _count(validation: float, size: int) -> int:
    if not (0 < validation < 1 or (validation >= 1 and validation.is_integer())):
        raise ShimError(
            f"validation is {validation:g}. Give a share between 0 and 1, a number of examples, "
            "or data."
        )
    count = int(validation) if validation >= 1 else max(round(validation * size), 1)
    if count >= size:
        raise ShimError(
            f"Holding out {count} of {size} examples leaves none to train on. Give more data, or "
            "a smaller validation."
        )
    return count


def _check(split: Split, examples: Split, name: str) -> None:
    if not size_of(split):
        raise ShimError(f"The {name} split has no examples.")
    unweighted = ({key: s[key] for key in ("inputs", "targets")} for s in (split, examples))
    check_alike(next(unweighted), next(unweighted), name)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(split)):
        _LOG.warning("The %s split holds NaN or infinity, which will spoil the loss.", name)
