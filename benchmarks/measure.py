"""Timing and memory helpers."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax


def seconds(work: Callable[[], Any]) -> float:
    """Returns the time that a call takes, including the wait for its result."""
    started = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - started


def interleaved(work: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Times each entry once a round, after a warm-up, in an order that rotates."""
    names = list(work)
    times: dict[str, list[float]] = {name: [] for name in names}
    for name in names:
        seconds(work[name])
    for number in range(rounds):
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            times[name].append(seconds(work[name]))
    return times


def ratio(times: Mapping[str, list[float]], name: str, baseline: str) -> str:
    """Returns the median of the rounds' ratios, with their quartiles, as text."""
    ratios = [a / b for a, b in zip(times[name], times[baseline], strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def peak_bytes(compiled: Any) -> int:
    """Returns the bytes that XLA allocates on one device for one call."""
    m = compiled.memory_analysis()
    return (
        m.argument_size_in_bytes
        + m.output_size_in_bytes
        + m.temp_size_in_bytes
        - m.alias_size_in_bytes
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints rows of text as a Markdown table."""
    from tabulate import tabulate  # The checks for a GPU use this module, and must run without it.

    print(tabulate(list(rows), header, tablefmt="github", disable_numparse=True))


def describe_machine() -> None:
    """Prints the version of JAX and the devices."""
    print(f"jax {jax.__version__} on {jax.device_count()} × {jax.devices()[0].device_kind}")
