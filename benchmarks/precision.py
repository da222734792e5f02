"""A width-512 transformer's step in each precision: time, memory and tracing, over float32's."""

import argparse
import functools
import statistics
from typing import Any

import jax

from algoperf_shim.runner.trial.compiles import forget_compiles
from submissions import nadamw, precision
from submissions.core.workload import objective_of

from .driver import Driver, transformer
from .measure import describe_machine, interleaved, print_table, ratio

SETTINGS: dict[str, dict[str, Any]] = {mode: {"precision": mode} for mode in precision.MODES}
SETTINGS["fp8_hybrid, delayed"] = {"precision": "fp8_hybrid", "fp8_scaling": "delayed"}


def kept_for_backward(driver: Driver, mode: str) -> int:
    """Returns the bytes that a compiled forward pass keeps for the backward pass."""
    objective = objective_of(driver.workload, nadamw.SUBMISSION.settings(precision=mode))

    def loss(params: Any, batch: Any) -> Any:
        logits, _ = precision.autocast(objective.forward, mode)(params, batch, None, driver.rng)
        return objective.loss(logits, batch)[0]

    kept = jax.eval_shape(
        lambda p, b: jax.vjp(lambda p: loss(p, b), p)[1], driver.params, driver.batch
    )
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept))


def trace_afresh(driver: Driver) -> None:
    """Traces the step with empty caches."""
    forget_compiles()
    driver.traced()


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument(
        "--batch_size", type=int, default=16, help="Use so many sequences of 128 tokens."
    )
    parser.add_argument("--depth", type=int, default=2)
    args = parser.parse_args()
    describe_machine()
    print(f"fp8 is {'native' if precision.fp8_is_native() else 'emulated'}")
    workload = transformer(width=512, depth=args.depth, context=128)
    drivers = {
        n: Driver(nadamw, workload, args.batch_size, hparams) for n, hparams in SETTINGS.items()
    }
    steps = interleaved({n: functools.partial(d.run, 1) for n, d in drivers.items()}, args.rounds)
    kept = {n: kept_for_backward(d, SETTINGS[n]["precision"]) for n, d in drivers.items()}
    scratch = {
        n: d.traced().lower().compile().memory_analysis().temp_size_in_bytes
        for n, d in drivers.items()
    }
    traces = interleaved({n: functools.partial(trace_afresh, d) for n, d in drivers.items()}, 5)

    print(f"A float32 step takes {1e3 * statistics.median(steps['float32']):.0f} ms.\n")
    rows = []
    for name in list(drivers)[1:]:
        memory = (f"{sizes[name] / sizes['float32']:.2f}" for sizes in (kept, scratch))
        cells = (name, ratio(steps, name, "float32"), *memory, ratio(traces, name, "float32"))
        rows.append(cells)
    print_table(["Mode", "Step time", "Kept for backward", "XLA's scratch", "Tracing"], rows)


if __name__ == "__main__":
    main()
