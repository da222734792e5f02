"""A user's data, cut into the splits of a workload."""

import dataclasses
import numbers

import jax
import numpy as np

from ...errors import ShimError
from ..batches import Split, shuffled, size_of, take
from .arrays import Columns, as_split, check_alike
from .single_examples import check_not_tokens
from .sources import Stream, fingerprints, is_arrays
from .stream_digest import stable_digest


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A data set holds a user's splits, and the stream of training batches if there is one."""

    splits: dict[str, Split]  # Of a stream, "train" holds only the start.
    # The training examples. For a stream that was not read to its end, those that were read.
    length: int
    stream: Stream | None = None
    held_out: frozenset[int] = frozenset()  # The fingerprints of a stream's validation examples.
    batch_size: int | None = None  # The stream's own.
    # For each held-out split that was read from a stream of its own, that stream's digest.
    digests: dict[str, str] = dataclasses.field(default_factory=dict)


def _held_out(stream: Stream, fraction: float, most: int) -> tuple[Split, frozenset[int], int]:
    """Holds examples of a stream out by fingerprint.

    It returns them, their fingerprints, and the number of examples that remain.
    """
    fix = "Pass validation data of its own, and `steps`."
    first = [x for batch in stream.finite_pass(0, fix) for x in fingerprints(batch)]
    count = _count(fraction, len(first))
    chosen = frozenset(sorted(first)[: min(count, most) if fraction < 1 else count])
    parts = []
    seen = []
    for batch in stream.finite_pass(1, fix):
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
    """Reads and checks a user's training, validation and test data.

    With `needs_length`, it reads a training stream to its end to count the examples.
    """
    digests: dict[str, str] = {}
    columns: Columns = {}

    def read_held_out(source: object, name: str) -> Split:
        if is_arrays(source):
            return as_split(source, name, columns)
        own_stream = Stream(source, name, columns)
        split = own_stream.whole()
        digests[name] = stable_digest(own_stream).digest
        return split

    stream = None
    batch_size = None
    held_out = frozenset[int]()
    if is_arrays(data):
        examples = as_split(data, "data", columns)
    else:
        stream = Stream(data, "data", columns)
        examples, batch_size = stream.head()
        check_not_tokens(examples, batch_size)
    length = size_of(examples)
    if not isinstance(validation, numbers.Real):
        splits = {"train": examples, "validation": read_held_out(validation, "validation")}
        if stream and needs_length:
            length = sum(map(size_of, stream.finite_pass(0, "Pass `steps`, the length of a run.")))
    elif stream:
        kept, held_out, length = _held_out(stream, float(validation), length)
        rest = np.array([x not in held_out for x in fingerprints(examples)])
        splits = {"train": take(examples, rest), "validation": kept}
    else:
        examples = shuffled(examples)
        count = _count(float(validation), length)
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
            f"validation is {validation:g}. Give a fraction between 0 and 1, a number of examples, "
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
    check_alike(_without_weights(split), _without_weights(examples), name)


def _without_weights(split: Split) -> Split:
    return {"inputs": split["inputs"], "targets": split["targets"]}
