"""The shared step beside the reference's: compiles, clock time, steady speed, memory, flatness."""

import argparse
import functools
import gc
import json
import resource
import statistics
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from algoperf_shim.importing import import_file
from algoperf_shim.runner.plan.loading import hparams_dir
from algoperf_shim.runner.trial.compiles import compiles
from algoperf_shim.workloads import mnist, shakespeare
from submissions import nadamw, sharding

from . import reference
from .driver import Driver, transformer
from .measure import describe_machine, interleaved, peak_bytes, ratio, seconds

CONFIGURATIONS = json.loads((hparams_dir() / "nadamw.json").read_text())


def five_trials(rival: ModuleType, steps: int = 50) -> None:
    """Prints the compiles and the clock time of five trials with different hyperparameters."""
    workload = shakespeare.Workload()
    clock = {nadamw: 0.0, rival: 0.0}
    count = {nadamw: 0, rival: 0}
    for configuration in CONFIGURATIONS:
        for module in clock:
            driver = Driver(module, workload, 32, configuration)
            with compiles() as names:
                clock[module] += seconds(functools.partial(driver.run, steps))
            count[module] += sum("train_step" in name for name in names)
    print(f"Five transformer trials of {steps} steps")
    print(f"  compiles: {count[nadamw]}; reference: {count[rival]}")
    print(f"  clock time / reference's: {clock[nadamw] / clock[rival]:.2f} ({clock[nadamw]:.1f} s)")


def steady_mnist(rival: ModuleType, rounds: int, steps: int = 200) -> None:
    """Prints the speed-up over the reference on MNIST, after the compile."""
    modules = {"ours": nadamw, "reference": rival}
    drivers = {
        name: Driver(m, mnist.Workload(), 64, CONFIGURATIONS[0]) for name, m in modules.items()
    }
    times = interleaved({n: functools.partial(d.run, steps) for n, d in drivers.items()}, rounds)
    each = 1e3 * statistics.median(times["ours"]) / steps
    print(f"MNIST at batch 64 ({each:.2f} ms a step)")
    print(f"  speed-up over the reference: {ratio(times, 'reference', 'ours')}")


def steady_transformer(label: str, workload: Any, batch_size: int, rounds: int, steps: int) -> None:
    """Prints the step's time and peak memory over those of a bare cached jit."""
    ours = Driver(nadamw, workload, batch_size, CONFIGURATIONS[0])
    bare = Driver(reference, workload, batch_size, CONFIGURATIONS[0])
    carry = jax.device_put((bare.optimizer_state[0], bare.params, None), sharding.replicated())
    rest = (bare.batch, *jax.device_put((bare.rng, 0.0, 0.1), sharding.replicated()))
    step = reference.jitted()

    def run_bare() -> Any:
        nonlocal carry
        for _ in range(steps):
            carry = step(workload, bare.optimizer_state[1], carry, *rest)[0]
        return carry

    times = interleaved({"ours": functools.partial(ours.run, steps), "bare": run_bare}, rounds)
    mine = peak_bytes(ours.traced().lower().compile())
    theirs = peak_bytes(step.lower(workload, bare.optimizer_state[1], carry, *rest).compile())
    print(f"{label} ({1e3 * statistics.median(times['ours']) / steps:.1f} ms a step)")
    print(f"  time / a bare cached jit's: {ratio(times, 'ours', 'bare')}")
    print(f"  peak memory / reference's: {mine / theirs:.4f} ({mine:,} and {theirs:,} bytes)")


def flatness(steps: int = 2000) -> None:
    """Prints whether the step's time and memory grow during a long trial.

    It interleaves an old trial with a young one, so that the machine's drift cancels.
    """
    old, young = (Driver(nadamw, mnist.Workload(), 64, CONFIGURATIONS[0]) for _ in range(2))

    def footprint() -> tuple[int, int]:
        gc.collect()
        return sum(a.nbytes for a in jax.live_arrays()), resource.getrusage(
            resource.RUSAGE_SELF
        ).ru_maxrss

    young.run(1)
    jax.block_until_ready(old.run(steps))
    before = footprint()
    jax.block_until_ready(old.run(9 * steps))
    after = footprint()
    runs = {"old": functools.partial(old.run, 100), "young": functools.partial(young.run, 100)}
    times = interleaved(runs, steps // 100)
    print(f"After {10 * steps:,} steps / within the first {steps:,}")
    print(f"  time a step: {ratio(times, 'old', 'young')}")
    print(
        f"  live arrays: {after[0] / before[0]:.3f}; peak host memory: {after[1] / before[1]:.3f}"
    )


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument(
        "--reference", type=Path, help="Compare with the official NAdamW's file, at this path."
    )
    args = parser.parse_args()
    rival = import_file(args.reference) if args.reference else reference
    describe_machine()
    flatness()  # First, while the process's peak memory is its own.
    five_trials(rival)
    steady_mnist(rival, args.rounds)
    steady_transformer("The shakespeare transformer", shakespeare.Workload(), 32, args.rounds, 10)
    wide = transformer(width=256, depth=4, context=128)
    steady_transformer("Width 256, 4 layers, 1,024 tokens", wide, 8, args.rounds, 1)


if __name__ == "__main__":
    main()
