"""Sprint's steps to target on the zoo's seen cases: with one part changed, or at other points."""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy import stats

from .ablated_sprint import CHANGES
from .race import Point
from .zoo.cases import SEEN, track_of

CASES = [case for case in SEEN if not case.endswith("_long") and case != "wide"]
VARIANTS: dict[str, Point] = {
    "Sprint": {},
    **{change: {"ablation": change} for change in CHANGES},
    "No average": {"average_span_factor": 1e-9},
}
_SUBMISSION = str(Path(__file__).with_name("ablated_sprint.py"))
_MISS = 1.5  # A miss counts as so many step hints.


def covering(shares: np.ndarray, count: int) -> list[int]:
    """Starts with the first row, and adds the one that most lowers each case's best steps."""
    chosen, logs = [0], np.log(shares).mean(2)
    while len(chosen) < count:
        rest = (row for row in range(len(logs)) if row not in chosen)
        chosen.append(min(rest, key=lambda row: logs[[*chosen, row]].min(0).mean()))
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--points", type=Path, help="a JSON list, from which to choose five")
    parser.add_argument("--seeds", type=int, nargs="+", default=[20, 21])
    parser.add_argument("--data_dir")
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/ablation"))
    args = parser.parse_args()
    points = args.points and json.loads(args.points.read_text())
    variants = {json.dumps(point): point for point in points} if points else VARIANTS
    shares = np.zeros((len(variants), len(args.cases), len(args.seeds)))
    for column, case in enumerate(args.cases):
        track = track_of(case, args.data_dir, args.log_dir)
        for row, point in enumerate(variants.values()):
            steps = [track.race(_SUBMISSION, point, seed).steps for seed in args.seeds]
            shares[row, column] = np.minimum(np.divide(steps, track.workload.step_hint), _MISS)
    print("| | Steps against the first row | Misses | Worst case |")
    for name, own in zip(variants, shares, strict=True):
        logs = np.log(own / shares[0])
        ratio, worst = np.exp(logs.mean()), args.cases[logs.mean(1).argmax()]
        error, misses = ratio * stats.sem(logs.ravel()), (own == _MISS).sum()
        print(f"| {name} | {ratio:.2f} ± {error:.2f} | {misses} | `{worst}` |")
    chosen = covering(shares, 5) if points else []
    for count, row in enumerate(chosen, 1):
        best = stats.gmean(shares[chosen[:count]].min(0) / shares[0], axis=None)
        print(f"With {list(variants)[row]}, the best point takes {best:.2f} of the steps.")


if __name__ == "__main__":
    main()
