"""Sprint's steps to the suite's targets when the step hint is far too short, or too long."""

import argparse
import statistics
from pathlib import Path

from algoperf_shim.workloads import SUITE

from .race import Track

_FACTORS = (1, 0.25, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=SUITE)
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12])
    parser.add_argument("--data_dir")
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/hints"))
    args = parser.parse_args()
    print("| Workload |", " | ".join(f"Hint × {factor}" for factor in _FACTORS), "|")
    table = []
    for name in args.workloads:
        track = Track(name, args.data_dir, args.log_dir)
        limit = 3 * track.workload.step_hint // 2
        runs = [
            [track.race("sprint", point, seed, max_global_steps=limit) for seed in args.seeds]
            for point in ({"step_hint_factor": factor} for factor in _FACTORS)
        ]
        table.append([statistics.median(run.steps for run in own) for own in runs])
        cells = (", ".join(run.shown for run in own) for own in runs)
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
    means = [statistics.geometric_mean(column) for column in zip(*table, strict=True)]
    print("| Median steps, relative |", " | ".join(f"{x / means[0]:.2f}" for x in means), "|")


if __name__ == "__main__":
    main()
