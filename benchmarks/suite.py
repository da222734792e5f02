"""What the suite costs: the time to each step hint, and the growth of scoring with the logs."""

import argparse
import functools
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

from algoperf_shim.workloads import SUITE, builtin_class
from submissions import nadamw

from .driver import Driver
from .measure import describe_machine, interleaved, print_table, ratio, seconds


def workload_row(name: str, data_dir: str | None) -> list[str]:
    """Runs the tuned baseline to the step hint, and returns the table's row for the workload."""
    workload = builtin_class(name)()
    driver = Driver(nadamw, workload, None, workload.baseline)
    queue = workload._build_input_queue(driver.rng, "train", data_dir, workload.default_batch_size)
    reading = 0.0
    steps = []
    results = []
    for step in range(1, workload.step_hint + 1):
        started = time.perf_counter()
        driver.batch = next(queue)
        reading += time.perf_counter() - started
        driver.rng = jax.random.PRNGKey(step)
        steps.append(seconds(functools.partial(driver.run, 1)))
        if step % (workload.step_hint // 2) == 0:
            result = workload.eval_model(
                global_batch_size=workload.eval_batch_size,
                params=driver.params,
                model_state=driver.model_state,
                rng=driver.rng,
                data_dir=data_dir,
                imagenet_v2_data_dir=None,
                global_step=step,
            )
            results.append(result)
    total = sum(steps) + reading
    metric = workload.target_metric_name
    curve = " → ".join(f"{result[f'validation/{metric}']:.4g}" for result in results)
    return [name, f"{total:.1f} s", f"{steps[0]:.1f} s", f"{reading / total:.1%}", curve]


def scoring_growth(logs: Path) -> None:
    """Prints how the time to score a folder grows when it holds ten times the logs."""

    def work(root: Path) -> None:
        command = [sys.executable, "-m", "algoperf_shim", "score", str(root)]
        subprocess.run(command, capture_output=True, check=True)

    with tempfile.TemporaryDirectory() as folder:
        for copy in range(10):
            for submission in filter(Path.is_dir, logs.iterdir()):
                shutil.copytree(submission, Path(folder, f"{submission.name}_{copy}"))
        times = interleaved({"once": lambda: work(logs), "tenfold": lambda: work(Path(folder))}, 3)
    print(f"Once: {min(times['once']):.2f} s; tenfold: {ratio(times, 'tenfold', 'once')}")


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir")
    parser.add_argument("--logs", type=Path, help="Time the scoring of this folder instead.")
    args = parser.parse_args()
    if args.logs:
        scoring_growth(args.logs)
        return
    describe_machine()
    header = ["Workload", "To the hint", "Compile", "Input pipeline", "Halfway → end"]
    print_table(header, (workload_row(name, args.data_dir) for name in SUITE))


if __name__ == "__main__":
    main()
