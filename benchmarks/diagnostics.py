"""What the layers' diagnostics and the check of the update add to a step."""

import argparse
import dataclasses
import functools
import statistics
import tempfile
from pathlib import Path
from typing import Any

from algoperf_shim.runner.store.logger import MetricsLogger
from submissions import nadamw

from .driver import Driver, transformer
from .measure import describe_machine, interleaved, ratio

PERIOD = 10


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    describe_machine()
    checked = dataclasses.replace(nadamw.SUBMISSION, finite_updates=False)
    cases: dict[str, tuple[Any, dict[str, int]]] = {
        "plain": (nadamw, {}),
        f"diagnostics_period={PERIOD}": (nadamw, {"diagnostics_period": PERIOD}),
        "finite_updates=False": (checked, {}),
    }
    with tempfile.TemporaryDirectory() as folder:
        runs = {}
        for name, (module, hparams) in cases.items():
            workload = transformer(width=256, depth=4, context=128)
            workload.attach_metrics_logger(MetricsLogger(Path(tempfile.mkdtemp(dir=folder))))
            driver = Driver(module, workload, 8, {"log_period": 500, **hparams})
            runs[name] = functools.partial(driver.run, PERIOD)
        times = interleaved(runs, args.rounds)
    each = 1e3 * statistics.median(times["plain"]) / PERIOD
    print(f"NAdamW on width 256, 4 layers, 1,024 tokens ({each:.1f} ms a step)")
    for name in list(cases)[1:]:
        print(f"  time with {name} / without: {ratio(times, name, 'plain')}")


if __name__ == "__main__":
    main()
