"""A digest of what a stream gives at every reading, in whatever order."""

import hashlib
from typing import NamedTuple

import numpy as np

from .sources import (
    HEAD_BYTES,
    HEAD_EXAMPLES,
    MOST_BYTES,
    MOST_EXAMPLES,
    Stream,
    bytes_of,
    fingerprints,
)

# A shuffled stream that drops its last batch can give the same examples twice by chance, and the
# same number of each class quite often. So agreement counts only after several readings.
_READINGS_OF_EXAMPLES = 4
_READINGS_OF_TARGETS = (6, 40)  # The fewest and the most. A short stream is cheap to read again.


class StreamDigest(NamedTuple):
    """A stream's digest comes with the part of the data that it covers."""

    digest: str
    part: str | None  # What it covers: "examples", "targets", or nothing.


class _Reading(NamedTuple):
    parts: dict[str, np.ndarray]  # A fingerprint of each example, and of each target, in order.
    has_ended: bool


def stable_digest(stream: Stream) -> StreamDigest:
    """Digests the examples if every reading gives the same ones, else the targets, else nothing.

    It covers a whole pass, or the start of a stream that goes on past the limits.
    """
    if not stream.is_too_long:
        first = _read(stream, most_examples=MOST_EXAMPLES, most_bytes=MOST_BYTES)
        stream.is_too_long = not first.has_ended
    if stream.is_too_long:
        first = _read_again(stream)
    fewest, most = _READINGS_OF_TARGETS
    affordable = MOST_EXAMPLES // max(len(first.parts["examples"]), 1)
    needed = {
        "examples": _READINGS_OF_EXAMPLES,
        "targets": min(max(affordable, fewest), most),
    }
    later: list[_Reading] = []
    for part, readings in needed.items():
        ordered = np.sort(first.parts[part])
        for index in range(readings - 1):
            if index == len(later):
                later.append(_read_again(stream))
            again = later[index].parts[part]
            is_stable = np.array_equal(np.sort(again), ordered)
            # The same order twice shows that the stream does not shuffle at random.
            if not is_stable or np.array_equal(again, first.parts[part]):
                break
        if is_stable:
            return StreamDigest(hashlib.sha256(ordered.tobytes()).hexdigest(), part)
    return StreamDigest(digest="", part=None)


def _read_again(stream: Stream) -> _Reading:
    if stream.is_too_long:
        return _read(stream, most_examples=HEAD_EXAMPLES, most_bytes=HEAD_BYTES)
    return _read(stream, most_examples=MOST_EXAMPLES, most_bytes=MOST_BYTES)


def _read(stream: Stream, most_examples: int, most_bytes: int) -> _Reading:
    examples: list[int] = []
    targets: list[int] = []
    size, has_ended = 0, True
    for batch in stream.checked_pass(seed=0):
        examples += fingerprints(batch)
        targets += fingerprints(batch["targets"])
        size += bytes_of(batch)
        if len(examples) > most_examples or size > most_bytes:
            has_ended = False
            break
    parts = {"examples": np.array(examples, "<u8"), "targets": np.array(targets, "<u8")}
    return _Reading(parts, has_ended)
