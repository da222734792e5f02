"""Reads a user's source of batches, as often as the trials need it."""

import hashlib
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ...errors import ShimError, summary
from ..batches import Batch, Split, size_of, take
from .arrays import Columns, as_split, check_alike
from .calling import named

HEAD_EXAMPLES, HEAD_BYTES = 10_000, 2**28  # How much of a stream is kept, and held out at most.
# A stream that goes on past one of these may never end.
MOST_EXAMPLES, MOST_BYTES, MOST_BATCHES = 10**6, 2**31, 10**5
_MOST_ANNOUNCED_EXAMPLES = 10**7  # An endless source may have a `len` too, such as sys.maxsize.


def is_arrays(data: object) -> bool:
    """Returns whether the data is given whole, as opposed to a source of batches."""
    if isinstance(data, list):
        return len(data) in (2, 3) and not all(map(_is_batch, data))
    return (
        hasattr(data, "shape")
        or isinstance(data, (tuple, Mapping, str))
        or not (callable(data) or isinstance(data, Iterable) or hasattr(data, "__getitem__"))
    )


def _is_batch(item: object) -> bool:
    return isinstance(item, Mapping) or (isinstance(item, (tuple, list)) and len(item) in (2, 3))


def bytes_of(batch: Split) -> int:
    """Returns the bytes of a batch's arrays."""
    return sum(leaf.nbytes for leaf in jax.tree.leaves(batch))


def _joined(parts: list[Split]) -> Split:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


def fingerprints(batch: Split) -> list[int]:
    """Returns a hash of each example, by which it is known however its source shuffles."""
    leaves = [np.ascontiguousarray(x).reshape(len(x), x[:1].size) for x in jax.tree.leaves(batch)]
    rows = np.hstack([leaf.view(np.uint8) for leaf in leaves])
    return [int.from_bytes(hashlib.blake2b(row.data, digest_size=8).digest()) for row in rows]


class _Recording:
    """Keeps the start of an iterator, which can be read only once, for later passes and trials."""

    def __init__(self, batches: Iterator[Split], what: str) -> None:
        self._batches, self._what = batches, what
        self._kept: list[Split] = []
        self._kept_bytes = self._batches_read = 0
        self._error: Exception | None = None

    def __iter__(self) -> Iterator[Split]:
        for position in itertools.count():
            if position < len(self._kept):
                yield self._kept[position]
            elif position < self._batches_read:
                raise ShimError(
                    f"{self._what} is an iterator that is too long to be kept in memory, so it "
                    f"can't be read again past its first {position:,} batches. Pass a function "
                    "that makes a new iterator at each call."
                )
            elif (batch := self._next()) is not None:
                yield batch
            else:
                return

    def _next(self) -> Split | None:
        if self._error:  # A generator that has failed would seem to have ended.
            raise self._error
        try:
            batch = next(self._batches, None)
        except BaseException as error:
            stopped = f"{self._what} is an iterator whose reading was interrupted. Make it anew."
            self._error = error if isinstance(error, Exception) else ShimError(stopped)
            raise
        if batch is not None:
            self._batches_read += 1
            # This covers all that is read before training.
            if self._kept_bytes <= MOST_BYTES and len(self._kept) <= MOST_EXAMPLES:
                self._kept.append(batch)
                self._kept_bytes += bytes_of(batch)
        return batch


class Stream:
    """A stream reads batches, many times over, from an iterable or a function that makes one."""

    def __init__(self, source: Any, what: str, columns: Columns) -> None:
        self._source = source
        self._what = what
        self._columns = columns
        self._first: Split | None = None
        self.check: Callable[[Split], None] = lambda batch: None  # It sees each training batch.
        self.is_too_long = False  # Set once a digest has found that it cannot read a whole pass.
        self._kept = _Recording(self._read(source), what) if isinstance(source, Iterator) else None

    def __getstate__(self) -> dict[str, Any]:
        if self._kept is not None:
            raise ShimError(
                f"The workload's {self._what} is an iterator, which cannot be sent to a worker "
                "process. Pass a function that makes the iterator, or run with jobs=0."
            )
        return vars(self) | {"is_too_long": False}

    def _read(self, batches: Iterable[object]) -> Iterator[Split]:
        """Checks and copies each batch, and leaves out the empty ones."""
        what = f"A batch of {self._what}"
        examples = 0
        empty_in_a_row = 0
        for given in batches:
            # A loader may fill the same buffer again.
            batch = jax.tree.map(np.array, as_split(given, what, self._columns, examples))
            self._first = self._first or batch
            check_alike(batch, self._first, what)
            examples += size_of(batch)
            empty_in_a_row = 0 if size_of(batch) else empty_in_a_row + 1
            if not empty_in_a_row:
                yield batch
            elif empty_in_a_row > MOST_BATCHES:
                raise ShimError(
                    f"{self._what} gives only empty batches after {examples} examples. Check how "
                    "it selects them."
                )

    def one_pass(self, seed: int) -> Iterator[Split]:
        """Returns the checked batches of one pass. A function that takes `seed` is given it."""
        if self._kept is not None:
            return iter(self._kept)
        if isinstance(self._source, Iterable) or not callable(self._source):
            return self._read(self._source)
        return self._read(self._source(**named(self._source, {"seed": seed})))

    def checked_pass(self, seed: int) -> Iterator[Split]:
        """Yields what `one_pass` does, and says how far it got if the user's code fails."""
        examples = 0
        try:
            for batch in self.one_pass(seed):
                examples += size_of(batch)
                yield batch
        except ShimError:
            raise
        except Exception as error:
            raise ShimError(
                f"{self._what} fails after {examples} examples, with {summary(error)}."
            ) from error

    def finite_pass(self, seed: int, fix: str, trusts_len: bool = True) -> Iterator[Split]:
        """Reads to the end, or refuses a stream that goes on past the limits and past its `len`."""
        examples = size = announced = 0
        for count, batch in enumerate(self.checked_pass(seed), 1):
            if count == 1 and trusts_len:
                announced = self._announced_batches(size_of(batch))
            examples = examples + size_of(batch)
            size = size + bytes_of(batch)
            is_long = examples > MOST_EXAMPLES or size > MOST_BYTES or count > MOST_BATCHES
            if is_long and count > announced:
                raise ShimError(
                    f"{self._what} goes on past a million examples, 100,000 batches or 2 GB. {fix}"
                )
            yield batch

    def _announced_batches(self, batch_size: int) -> int:
        """Returns the source's `len` if that many batches can be read in good time, and else 0."""
        try:
            count = len(self._source)
        except (TypeError, OverflowError, NotImplementedError):
            return 0
        is_modest = count <= MOST_BATCHES and count * batch_size <= _MOST_ANNOUNCED_EXAMPLES
        return count if is_modest or isinstance(self._source, list) else 0

    def head(self) -> tuple[Split, int]:
        """Returns the first examples, and the first batch's size."""
        parts = []
        examples = 0
        size = 0
        for batch in self.one_pass(0):
            parts.append(batch)
            examples = examples + size_of(batch)
            size = size + bytes_of(batch)
            if examples >= HEAD_EXAMPLES or size >= HEAD_BYTES:
                break
        return self._as_one(parts), size_of(parts[0])

    def whole(self) -> Split:
        """Returns all examples, for a held-out split."""
        fix = "It is held in memory, so cut it short with itertools.islice."
        return self._as_one(list(self.finite_pass(0, fix, trusts_len=False)))

    def _as_one(self, parts: list[Split]) -> Split:
        if not parts:
            raise ShimError(f"{self._what} gives no batch. Pass an iterator that is not used up.")
        return _joined(parts)

    def batches(self, size: int, seed: list[int], held_out: Container[int]) -> Iterator[Batch]:
        """Yields endless batches of one size, without the examples that are held out."""
        waiting: list[Split] = []
        for number in itertools.count():
            count = 0
            for batch in self.one_pass(np.random.RandomState([*seed, number]).randint(2**31 - 1)):
                if held_out:
                    batch = take(
                        batch, np.array([x not in held_out for x in fingerprints(batch)], bool)
                    )
                self.check(batch)
                waiting.append(batch)
                count += size_of(batch)
                while sum(map(size_of, waiting)) >= size:
                    ready = _joined(waiting)
                    waiting = [take(ready, slice(size, None))] if size_of(ready) > size else []
                    yield take(ready, slice(size))
            if not count:
                raise ShimError(
                    f"{self._what} gives nothing more when it is read again. Pass a function "
                    "that makes a new iterator at each call."
                )
