"""Adds up what one device does in a step, as kernels, transfers and buffers."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping

import jax
import numpy as np

from . import a100

# A function that gives a small array's value at each simulated step. It is a function so that the
# values are computed only when a branch depends on them.
ValueByStep = Callable[[], jax.Array]


@dataclasses.dataclass
class Totals:
    """The totals are one device's means for a step. Periodic work counts by its frequency."""

    flops: float = 0
    traffic_bytes: float = 0
    collectives: float = 0
    collective_bytes: float = 0  # What the device receives.
    serial_kernels: float = 0  # Calls that take one matrix at a time.
    seconds: float = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*map(operator.add, dataclasses.astuple(self), dataclasses.astuple(other)))


@dataclasses.dataclass(eq=False)
class Buffer:
    """A buffer is an array in device memory, with the span of time in which it is live."""

    size: float  # In bytes on one device.
    shards: int
    stage: int  # How many kernels lie on the longest path to it.
    first_used: int
    last_used: int
    is_scratch: bool = True  # The state and the weights are counted apart, and updated in place.


@dataclasses.dataclass(eq=False)
class Value:
    """A value is an array in a trace. Elementwise work is deferred until a kernel needs it.

    Attributes:
        size: Its bytes, summed over its shards.
        reads: The parts of buffers that it is computed from, with their bytes over all shards.
        is_stored: Whether it is one buffer as it stands, so that it takes no kernel to make.
        shards: The number of shards.
        shards_per_matrix: Among how many devices each single matrix is split.
        split_axes: Which of its axes are split, as long as that is known.
    """

    size: float
    reads: Mapping[tuple[Buffer, Hashable], float] = dataclasses.field(default_factory=dict)
    is_stored: bool = False
    shards: int = 1
    shards_per_matrix: int = 1
    split_axes: tuple[int, ...] | None = None
    by_step: ValueByStep | None = None

    @property
    def stage(self) -> int:
        """Returns the number of kernels on the longest path to the buffers that it reads."""
        return max((buffer.stage for buffer, _ in self.reads), default=0)


class CostCounter:
    """Adds up the kernels, transfers and buffers of a step on one device.

    Elementwise kernels of the same stage and sharding read a buffer once, as XLA's fusions do.
    """

    def __init__(self, weight: float) -> None:
        self.totals = Totals()
        self.weight = weight  # How often, in a step, the work now being added is done.
        self._buffers: list[Buffer] = []
        self._clock = itertools.count(1)
        self._done: set[Hashable] = set()

    def store(self, value: Value, stage: int, is_scratch: bool = True) -> Value:
        """Makes `value` a buffer of its own, at no cost."""
        now = next(self._clock)
        buffer = Buffer(value.size / value.shards, value.shards, stage, now, now, is_scratch)
        self._buffers.append(buffer)
        value.reads = {(buffer, None): value.size}
        value.is_stored = True
        return value

    def fused(self, result: Value, operands: Iterable[Value]) -> Value:
        """Adds a kernel that computes its operands as it goes, and writes `result`."""
        operands = list(operands)
        stage = max((operand.stage for operand in operands), default=0)
        traffic, is_new = result.size / result.shards, True
        for operand in operands:
            for (buffer, part), size in operand.reads.items():
                own_bytes = size / max(operand.shards, buffer.shards)
                if self._is_first(("read", buffer, part, stage, operand.shards)):
                    traffic += own_bytes
                elif own_bytes >= result.size / result.shards / 2:
                    is_new = False
        self.touch(operands)
        is_kernel = is_new and traffic > 1024  # Scalar arithmetic joins some other kernel.
        seconds = a100.traffic_seconds(traffic) + a100.KERNEL_SECONDS * is_kernel
        self.add(traffic_bytes=traffic, seconds=seconds)
        return self.store(result, stage + 1)

    def stored(self, value: Value) -> Value:
        """Returns `value`, after adding the kernel that writes it out if that is needed."""
        return value if value.is_stored else self.fused(value, [dataclasses.replace(value)])

    def library_call(self, results: list[Value], operands: list[Value]) -> float:
        """Stores operands and results, and returns the bytes of both on one device."""
        stage = max(self.stored(operand).stage for operand in operands)
        self.touch(operands)
        for result in results:
            self.store(result, stage + 1)
        return sum(value.size / value.shards for value in (*results, *operands))

    def transfer(self, received: float, stage: int) -> None:
        """Adds a transfer. Those of one stage count as one collective, as XLA combines them."""
        count = self._is_first(("transfer", stage))
        seconds = a100.link_seconds(received) + a100.COLLECTIVE_SECONDS * count
        self.add(collectives=count, collective_bytes=received, seconds=seconds)

    def touch(self, values: Iterable[Value]) -> None:
        """Keeps the buffers that these values read alive until the next result is written."""
        now = next(self._clock) + 1
        for value in values:
            for buffer, _ in value.reads:
                buffer.last_used = now

    def add(self, **amounts: float) -> None:
        """Adds to fields of the totals, weighted by how often the current work is done."""
        for name, amount in amounts.items():
            setattr(self.totals, name, getattr(self.totals, name) + self.weight * amount)

    def peak_scratch_bytes(self) -> float:
        """Returns the most bytes that the scratch buffers take at once."""
        changes = np.zeros(next(self._clock) + 3)
        for buffer in (buffer for buffer in self._buffers if buffer.is_scratch):
            changes[buffer.first_used] += buffer.size
            changes[buffer.last_used + 1] -= buffer.size
        return float(np.cumsum(changes).max())

    def _is_first(self, key: Hashable) -> bool:
        is_first = key not in self._done
        self._done.add(key)
        return is_first


def value_like(array: jax.core.ShapedArray, sharding: jax.NamedSharding | None = None) -> Value:
    """Returns a `Value` with an array's size, and with its shards if a sharding is given."""
    value = Value(math.prod(array.shape) * array.dtype.itemsize)
    if sharding is not None and value.size:
        pairs = zip(array.shape, sharding.shard_shape(array.shape), strict=True)
        splits = [whole // part for whole, part in pairs]
        value.shards = math.prod(splits)
        value.shards_per_matrix = math.prod(splits[-2:])
        value.split_axes = tuple(splits)
    return value
