"""Times what sharing compiled programs saves, with whole commands as a user runs them.

Each round starts with an empty cache and an empty folder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from algoperf_shim.cache import CACHE_VARIABLE

from .measure import describe_machine, ratio, seconds

_FACTORS = (0.25, 0.5, 1, 2, 4)
_LEARNING_RATE = 0.01


def timed(command: Sequence[str], folder: Path) -> float:
    """Runs a command in a folder, which holds its cache too."""
    folder.mkdir(exist_ok=True)
    environment = os.environ | {CACHE_VARIABLE: str(folder / "cache")}
    argv = [sys.executable, "-m", "algoperf_shim", *command]
    return seconds(
        lambda: subprocess.run(argv, cwd=folder, env=environment, check=True, capture_output=True)
    )


def one_round(number: int, data_dir: str, folder: Path) -> dict[str, float]:
    """Times each command once, and returns the seconds by name."""
    data = f"--data_dir={data_dir}"
    run = ["run", "--submission_path=sprint", "--workload=small_lm", "--max_global_steps=10", data]
    times = {"first": timed(run, folder / "run"), "repeated": timed(run, folder / "run")}

    # Both commands run sprint at five learning rates, for the whole step hint, on one seed.
    grid = {"learning_rate": {"feasible_points": [_LEARNING_RATE * x for x in _FACTORS]}}
    (space := folder / "space.json").write_text(json.dumps(grid))
    commands = {
        "sensitivity": [
            "sensitivity",
            "--submissions=sprint",
            f"--hparam=learning_rate={_LEARNING_RATE}",
            "--num_studies=1",
            "--eval_period_steps=84",
        ],
        "tune --grid": [
            "tune",
            "--submission_path=sprint",
            "--grid",
            f"--tuning_search_space={space}",
            "--horizon=1",
            "--nostop_early",
        ],
    }
    for name in sorted(commands, reverse=bool(number % 2)):
        command = [*commands[name], "--workloads=small_lm", "--rng_seed=100", data]
        times[name] = timed(command, folder / commands[name][0])
    return times


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data_dir", required=True, help="Read the data that `fetch` has put here."
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    describe_machine()
    times: dict[str, list[float]] = {}
    for number in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            found = one_round(number, str(Path(args.data_dir).resolve()), Path(folder))
        print(", ".join(f"{name}: {value:.1f} s" for name, value in found.items()), flush=True)
        for name, value in found.items():
            times.setdefault(name, []).append(value)
    print("A repeated run, over the first:", ratio(times, "repeated", "first"))
    print("sensitivity, over tune --grid:", ratio(times, "sensitivity", "tune --grid"))


if __name__ == "__main__":
    main()
