"""Measures what echoing costs the host at the official speech shapes, and while it is idle."""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from algoperf_shim.workloads import builtin_class
from submissions import sharding, sprint
from submissions.core.features.echo.buffer import Buffer

from .driver import Driver
from .measure import describe_machine, interleaved, ratio, seconds

_BATCH, _SAMPLES, _TOKENS, _RATE = 256, 320_000, 256, 16_000


def speech() -> Iterator[dict[str, Any]]:
    """Yields batches of the official speech shapes that lie on the devices, as the official do.

    The audio is whole-numbered noise. Most clips last 11 to 17 seconds, and the mean is 12.3.
    """
    rng = np.random.default_rng(0)
    while True:
        is_long = rng.random(_BATCH) < 0.78
        length = np.where(is_long, rng.uniform(11, 17, _BATCH), rng.uniform(1.5, 11, _BATCH))
        padding = np.arange(_SAMPLES)[None] >= _RATE * length[:, None]
        audio = np.where(padding, 0, rng.integers(-9000, 9000, padding.shape, np.int16))
        unsaid = np.arange(_TOKENS)[None] >= 4 * length[:, None]
        tokens = np.where(unsaid, 0, rng.integers(1, 1024, unsaid.shape))
        batch = {"inputs": (audio, padding), "targets": (tokens, unsaid)}
        floats = jax.tree.map(lambda x: x.astype(np.float32), batch)
        yield jax.block_until_ready(jax.device_put(floats, sharding.batch_sharded()))


def official_shapes(rounds: int) -> None:
    """Prints the memory of an echoed example, and the time to store and to draw a batch."""
    buffer = Buffer()
    storing = []
    for batch in itertools.islice(speech(), rounds):
        storing.append(seconds(functools.partial(buffer.add, batch, rounds)))
    whole = sum(leaf.nbytes for leaf in jax.tree.leaves(batch)) / _BATCH
    rng = np.random.default_rng(0)
    drawing = []
    arriving = []
    for _ in range(rounds):
        started = time.perf_counter()
        batch = buffer.draw(rng)
        drawing.append(time.perf_counter() - started)
        arriving.append(drawing[-1] + seconds(functools.partial(dict, batch)))
    print(
        f"An example takes {buffer.nbytes / rounds / _BATCH:,.0f} bytes in place of {whole:,.0f}."
    )
    print(f"Storing a batch takes {1e3 * statistics.median(storing):.0f} ms, with its copy.")
    print(
        f"Drawing one takes {1e3 * statistics.median(drawing):.0f} ms of the host's time,", end=" "
    )
    print(f"and {1e3 * statistics.median(arriving):.0f} ms until the devices have it whole.")


def unused(rounds: int) -> None:
    """Prints what idle echoing adds to a step on `digits`, where the host's part is largest."""
    workload = builtin_class("digits")()

    def stepping(hparams: dict[str, Any]) -> Any:
        driver = Driver(sprint, workload, None, hparams)
        queue = workload._build_input_queue(driver.rng, "train", None, 64)

        def run() -> Any:
            for _ in range(100):
                driver.batch = driver.data_selection(queue, driver.global_step, driver.rng)
                driver.run(1)
            return driver.params

        return run

    times = interleaved({"on": stepping({}), "off": stepping({"echo_limit": 0})}, 8 * rounds)
    step = 10 * statistics.median(times["off"])
    print(
        f"With a quick loader, a step of {step:.1f} ms takes {ratio(times, 'on', 'off')} as long."
    )


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=8)
    rounds = parser.parse_args().rounds
    describe_machine()
    official_shapes(rounds)
    unused(rounds)


if __name__ == "__main__":
    main()
