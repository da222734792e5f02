"""Reads a user's arrays or batches, in the forms that people keep them in."""

import copy
import hashlib
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...errors import ShimError, summary
from ..batches import Batch, Split, size_of, take
from .calling import named

HEAD_EXAMPLES, HEAD_BYTES = 10_000, 2**28  # How much of a stream is kept, and held out at most.
MOST_EXAMPLES, MOST_BYTES = 10**6, 2**31  # A stream that goes on past these may never end.
_PARTS = ("inputs", "targets", "weights")
_TARGET_KEYS = ("targets", "target", "labels", "label", "y")
_FORMS = 'Give (inputs, targets), (inputs, targets, weights), or a dict with a key "targets".'


def is_arrays(data: object) -> bool:
    """As opposed to a source of batches, such as a list of pairs."""
    if isinstance(data, list):
        return not (data and isinstance(data[0], (tuple, Mapping)))
    return (
        hasattr(data, "shape")
        or isinstance(data, (tuple, Mapping, str))
        or not (callable(data) or isinstance(data, Iterable) or hasattr(data, "__getitem__"))
    )


def as_split(data: object, what: str) -> Split:
    """A dict of "inputs", "targets" and perhaps "weights", in the dtypes that JAX computes in."""
    if isinstance(data, (tuple, list)) and len(data) in (2, 3):
        parts = dict(zip(_PARTS, data, strict=False))
    elif isinstance(data, Mapping):
        parts = _named_parts(dict(data), what)
    else:
        raise ShimError(f"{what} can't be read from a {type(data).__name__} like this. {_FORMS}")
    split = {name: _arrays(part, f"{what}: {name}") for name, part in parts.items()}
    sizes = {path: shape[0] for path, shape in shapes_of(split).items()}
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{path} has {size}" for path, size in sizes.items())
        raise ShimError(f"{what} needs one row of each array for each example, but {listed}.")
    if "weights" in split:
        split["weights"] = split["weights"].astype(np.float32, copy=False)
    return split


def shapes_of(tree: object) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x.shape for path, x in leaves}


def check_alike(split: Split, model: Split, what: str) -> None:
    """Their examples must have the same parts and shapes."""
    found, wanted = ({k: shape[1:] for k, shape in shapes_of(s).items()} for s in (split, model))
    if found != wanted:
        raise ShimError(
            f"{what} has examples of shapes {found}, and the first ones have {wanted}. "
            "Pad or reshape them to one shape."
        )


def _named_parts(data: dict[str, object], what: str) -> dict[str, object]:
    if (key := next((key for key in _TARGET_KEYS if key in data), None)) is None or len(data) < 2:
        raise ShimError(f"{what} has the keys {', '.join(map(str, data))}. {_FORMS}")
    parts = {"targets": data.pop(key)}
    if "weights" in data and len(data) > 1:
        parts["weights"] = data.pop("weights")
    return {"inputs": data.popitem()[1] if len(data) == 1 else data, **parts}


def _arrays(part: object, what: str) -> Any:
    if isinstance(part, Mapping):
        return {key: _arrays(value, f"{what}/{key}") for key, value in part.items()}
    if isinstance(part, tuple):
        return tuple(_arrays(value, f"{what}/{index}") for index, value in enumerate(part))
    try:
        array = np.asarray(part)
    except ValueError:
        raise ShimError(f"{what} has rows of different lengths. Pad them to one.") from None
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise ShimError(f"{what} holds {array.dtype.name} values. Encode them as numbers.")
    if not array.ndim:
        raise ShimError(f"{what} is one number. Give arrays with a row for each example.")
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if array.dtype.kind in "iu" and narrow is not array and (narrow != array).any():
        raise ShimError(f"{what} has integers beyond {narrow.dtype}. Number them from 0.")
    return narrow


def _joined(parts: list[Split]) -> Split:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *xs: np.concatenate(xs), *parts)


def fingerprints(batch: Split) -> list[int]:
    """A number for each example, by which it is known however its source shuffles."""
    leaves = [np.ascontiguousarray(x).reshape(len(x), x[:1].size) for x in jax.tree.leaves(batch)]
    rows = np.hstack([leaf.view(np.uint8) for leaf in leaves])
    return [int.from_bytes(hashlib.blake2b(row.data, digest_size=8).digest()) for row in rows]


class Stream:
    """Batches from an iterator, an iterable or a function that returns one, readable many times."""

    def __init__(self, source: Any, what: str) -> None:
        self._source, self._what = source, what
        self._first: Split | None = None
        self.check: Callable[[Split], None] = lambda batch: None  # It sees each training batch.
        self.is_finite = isinstance(source, Sized)
        self.is_too_long = False  # Set once a digest has found that it cannot read a whole pass.
        # An iterator can be read only once, so this keeps what it has given for the next trial.
        self._kept = itertools.tee(self._read(source))[0] if isinstance(source, Iterator) else None

    def __getstate__(self) -> dict[str, Any]:
        if self._kept is not None:
            raise ShimError(
                f"The workload's {self._what} is an iterator, which cannot be sent to a worker "
                "process. Pass a function that makes the iterator, or run with jobs=0."
            )
        return vars(self) | {"is_too_long": False}

    def _read(self, batches: Iterable[object]) -> Iterator[Split]:
        for given in batches:
            # A loader may fill the same buffer again.
            batch = jax.tree.map(np.array, as_split(given, f"A batch of {self._what}"))
            self._first = self._first or batch
            check_alike(batch, self._first, f"A batch of {self._what}")
            yield batch

    def one_pass(self, seed: int) -> Iterator[Split]:
        if self._kept is not None:
            return copy.copy(self._kept)
        if isinstance(self._source, Iterable) or not callable(self._source):
            return self._read(self._source)
        return self._read(self._source(**named(self._source, {"seed": seed})))

    def checked_pass(self, seed: int) -> Iterator[Split]:
        """As `one_pass`, but an error in the user's code says how far the stream got."""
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

    def head(self, examples: float, size_in_bytes: float) -> tuple[Split, int, bool]:
        """Reads up to either limit. Returns that, the first batch's size, and whether it ended."""
        parts, ended = [], True
        for batch in self.one_pass(0):
            parts.append(batch)
            examples -= size_of(batch)
            size_in_bytes -= sum(leaf.nbytes for leaf in jax.tree.leaves(batch))
            if min(examples, size_in_bytes) <= 0:
                ended = False
                break
        if not parts:
            raise ShimError(f"{self._what} gives no batch. Pass an iterator that is not used up.")
        return _joined(parts), size_of(parts[0]), ended

    def batches(self, size: int, seed: list[int], held_out: Container[int]) -> Iterator[Batch]:
        """Endless batches of one size, without the examples whose fingerprints are held out."""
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


def whole(stream: Stream, what: str) -> Split:
    """All of a held-out split."""
    split, _, ended = stream.head(MOST_EXAMPLES, MOST_BYTES)
    if not ended:
        raise ShimError(
            f"{what} goes on past a million examples or 2 GB, and is held in memory. Cut it short "
            "with itertools.islice."
        )
    return split
