"""Reads the memory, the transfers and the branches from XLA's dump of a compiled program."""

import collections
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r" = (\(.*?\)|\S+) ([a-z-]+)\((.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|body|to_apply|_computations?)=(\{[^}]*\}|[^,\s]+)")
_TRIP_COUNT = re.compile(r'known_trip_count":\{"n":"(\d+)"')
# An asynchronous collective's result is that of its second half.
_COLLECTIVE = re.compile(
    r"(all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-done)?"
)


class Contents(NamedTuple):
    """The contents of a program count its collectives and stalls in one call.

    A loop's body counts once for each iteration, and every branch counts.
    """

    collectives: dict[str, int]
    collective_bytes: dict[str, int]  # Of their results on one device.
    stalls: int  # Branches, and loops of unknown length. The host waits for their conditions.


def contents_of(text: str) -> Contents:
    """Counts the collectives and the stalls in the HLO text of a compiled program."""
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}
    counts = collections.Counter[str]()
    sizes = collections.Counter[str]()

    def stalls_in(name: str, times: int) -> int:
        stalls = 0
        for result, operation, rest in _INSTRUCTION.findall(bodies.get(name, "")):
            iterations = _TRIP_COUNT.search(rest)
            stalls += times * (
                operation == "conditional" or (operation == "while" and not iterations)
            )
            if match := _COLLECTIVE.fullmatch(operation):
                counts[match[1]] += times
                sizes[match[1]] += times * _bytes(result)
            elif operation not in ("async-done", "async-update"):
                for inner in re.findall(r"[\w.-]+", " ".join(_CALLED.findall(rest))):
                    stalls += stalls_in(inner, times * int(iterations[1]) if iterations else times)
        return stalls

    stalls = sum(stalls_in(name, 1) for is_entry, name, _ in computations if is_entry)
    return Contents(dict(counts), dict(sizes), stalls)


def scratch_bytes(buffer_assignment: str) -> int:
    """Returns the bytes that a call allocates on a device, besides those of its arguments."""
    allocations = re.findall(r"^allocation \d+: size (\d+)(.*)", buffer_assignment, re.MULTILINE)
    return sum(int(size) for size, kind in allocations if ", parameter " not in kind)


def _bytes(result: str) -> int:
    return sum(
        max(int(bits or 8) // 8, 1) * math.prod(map(int, filter(None, shape.split(","))))
        for bits, shape in _ARRAY.findall(result)
    )
