"""A user's data, cut into the splits of a workload."""

import dataclasses
import logging
import numbers
from collections.abc import Iterator

import jax
import numpy as np

from ...errors import ShimError
from ..batches import Split, shuffled, size_of, take
from .sources import (
    HEAD_BYTES,
    HEAD_EXAMPLES,
    MOST_BYTES,
    MOST_EXAMPLES,
    Stream,
    as_split,
    check_alike,
    fingerprints,
    is_arrays,
    whole,
)
from .stream_digest import stable_digest

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Dataset:
    splits: dict[str, Split]  # Of a stream, "train" holds only the start.
    length: (
        int  # Of the training data. Of a stream that was not read to its end, that of its start.
    )
    stream: Stream | None = None
    held_out: frozenset[int] = frozenset()  # The fingerprints of a stream's validation examples.
    batch_size: int | None = None  # The stream's own.
    # For each held-out split that was read from a stream of its own, that stream's digest.
    digests: dict[str, str] = dataclasses.field(default_factory=dict)


def _pass(stream: Stream, seed: int, fix: str) -> Iterator[Split]:
    """Reads a stream to its end, or refuses one that does not seem to have any."""
    examples = size = 0
    for batch in stream.checked_pass(seed):
        examples += size_of(batch)
        size += sum(leaf.nbytes for leaf in jax.tree.leaves(batch))
        if not stream.is_finite and (examples > MOST_EXAMPLES or size > MOST_BYTES):
            raise ShimError(f"data goes on past a million examples or 2 GB. {fix}")
        yield batch


def _held_out(stream: Stream, share: float, most: int) -> tuple[Split, frozenset[int], int]:
    """Chooses by fingerprint from the whole stream. Also returns how many examples remain."""
    fix = "Pass validation data of its own, and `steps`."
    first = [x for batch in _pass(stream, 0, fix) for x in fingerprints(batch)]
    count = _count(share, len(first))
    chosen = frozenset(sorted(first)[: min(count, most) if share < 1 else count])
    parts, seen = [], []
    for batch in _pass(stream, 1, fix):
        seen.append(own := fingerprints(batch))
        parts.append(take(batch, np.array([x in chosen for x in own], bool)))
    second = [x for own in seen for x in own]
    # A loader that drops its last batch leaves out other examples in each pass.
    if not second or len(set(second) - set(first)) > min(max(map(len, seen)), len(first) // 2):
        raise ShimError(
            "data gives other examples each time that it is read, as augmentation does, so none "
            "can be kept from training. Pass validation data of its own."
        )
    found = jax.tree.map(lambda *own: np.concatenate(own), *parts)
    order = np.argsort(np.array([x for x in second if x in chosen], np.uint64), kind="stable")
    return take(found, order), chosen, sum(x not in chosen for x in first)


def read_dataset(data: object, validation: object, test: object, needs_length: bool) -> Dataset:
    digests: dict[str, str] = {}

    def read_held_out(source: object, name: str) -> Split:
        if is_arrays(source):
            return as_split(source, name)
        own_stream = Stream(source, name)
        split = whole(own_stream, name)
        digests[name] = stable_digest(own_stream).digest
        return split

    stream, batch_size, held_out = None, None, frozenset[int]()
    if is_arrays(data):
        examples = as_split(data, "data")
    else:
        stream = Stream(data, "data")
        examples, batch_size, _ = stream.head(HEAD_EXAMPLES, HEAD_BYTES)
    length = size_of(examples)
    if not isinstance(validation, numbers.Real):
        splits = {"train": examples, "validation": read_held_out(validation, "validation")}
        if stream and needs_length:
            length = sum(map(size_of, _pass(stream, 0, "Pass `steps`, the length of a run.")))
    elif stream:
        kept, held_out, length = _held_out(stream, float(validation), length)
        rest = np.array([x not in held_out for x in fingerprints(examples)])
        splits = {"train": take(examples, rest), "validation": kept}
    else:
        examples, count = shuffled(examples), _count(float(validation), length)
        splits = {
            "train": take(examples, slice(count, None)),
            "validation": take(examples, slice(count)),
        }
        length -= count
    if test is not None:
        splits["test"] = read_held_out(test, "test")
    for name, split in splits.items():
        _check(split, examples, name)
    return Dataset(splits, length, stream, held_out, batch_size, digests)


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
