"""What sprint costs beside NAdamW on each workload of the suite, to compile and for a step."""

import argparse
import functools
import math
import statistics
from types import ModuleType

import jax

from algoperf_shim.runner.trial.compiles import forget_compiles
from algoperf_shim.workloads import SUITE, builtin_class
from algoperf_shim.workloads.base import SmallWorkload
from submissions import nadamw, sprint

from .driver import Driver
from .measure import describe_machine, interleaved, print_table, ratio, seconds

_EARLY_STEPS = 20  # Sprint updates its eigenbases at each of these steps.


def first_calls(module: ModuleType, workload: SmallWorkload, batch: object) -> tuple[Driver, float]:
    """Times the first step and the first preparation to evaluate, which both compile."""
    forget_compiles()
    driver = Driver(module, workload, None, {})
    driver.batch = batch
    step = seconds(functools.partial(driver.run, 1))
    return driver, step + seconds(lambda: driver.prepare_for_eval(1, driver.rng))


def compare(name: str, data_dir: str | None, rounds: int) -> tuple[list[str], float, float]:
    """Returns a workload's row, and the ratios of the first calls and of the later steps."""
    workload = builtin_class(name)()
    size = workload.default_batch_size
    key = jax.random.PRNGKey(0)
    batch = next(workload._build_input_queue(key, "train", data_dir, size))
    drivers = {}
    compiles = {"nadamw": math.inf, "sprint": math.inf}
    for label, module in [("nadamw", nadamw), ("sprint", sprint)] * 2:  # The quicker one counts.
        drivers[label], taken = first_calls(module, workload, batch)
        compiles[label] = min(compiles[label], taken)
    for driver in drivers.values():
        driver.run(_EARLY_STEPS)
    interval = drivers["sprint"].trial.settings.precondition_frequency
    times = interleaved({n: functools.partial(d.run, interval) for n, d in drivers.items()}, rounds)
    first = compiles["sprint"] / compiles["nadamw"]
    row = [
        name,
        f"{compiles['nadamw']:.1f} s",
        f"{first:.2f}",
        f"{1e3 * statistics.median(times['nadamw']) / interval:.1f} ms",
        ratio(times, "sprint", "nadamw"),
    ]
    pairs = zip(times["sprint"], times["nadamw"], strict=True)
    return row, first, statistics.median(ours / theirs for ours, theirs in pairs)


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=SUITE)
    parser.add_argument("--data_dir")
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    describe_machine()
    warm_up = builtin_class("digits")()  # The first compile in a process also pays for imports.
    first_calls(sprint, warm_up, warm_up.example_batch(64))
    results = [compare(name, args.data_dir, args.rounds) for name in args.workloads]
    rows, firsts, ratios = zip(*results, strict=True)
    header = ["Workload", "NAdamW's first step", "Sprint's ratio"]
    header += ["NAdamW's later steps", "Sprint's ratio"]
    print_table(header, rows)
    print(f"Geometric mean of the first steps' ratios: {statistics.geometric_mean(firsts):.2f}")
    print(f"Geometric mean of the later steps' ratios: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
