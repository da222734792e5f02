"""Sprint against the NAdamW that was tuned for each case of the zoo, on fresh seeds."""

import argparse
import statistics
from pathlib import Path

from ..race import Track
from .cases import CASES, HELD_OUT, SEEN, track_of

_GROUPS = {
    f"{name}, {'long' if long else 'quick'}": [c for c in cases if c.endswith("_long") == long]
    for name, cases in (("Seen", SEEN), ("Held out", HELD_OUT))
    for long in (False, True)
}


def speed_ups(case: str, track: Track, seeds: list[int]) -> tuple[float, float]:
    """Prints a row, and returns the gains in steps and time. NAdamW misses count as the hint."""
    hint, limit = track.workload.step_hint, 3 * track.workload.step_hint // 2
    rivals = [
        ("nadamw", track.workload.baseline, {}),
        ("sprint", None, {"max_global_steps": limit}),
    ]
    runs = [[track.race(*rival[:2], seed, **rival[2]) for rival in rivals] for seed in seeds]
    theirs, ours = zip(*runs, strict=True)
    steps = statistics.median(min(run.steps, hint) for run in theirs)
    gain = steps / statistics.median(run.steps for run in ours)
    seconds = [statistics.median(run.seconds for run in own) for own in (theirs, ours)]
    cells = (", ".join(run.shown for run in own) for own in (theirs, ours))
    time = seconds[0] / seconds[1] if gain else 0
    print(f"| `{case}` |", " | ".join(cells), f"| {gain:.2f}× | {time:.2f}× |", flush=True)
    return gain, time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--data_dir")
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/zoo"))
    args = parser.parse_args()
    print("| Case | NAdamW's steps | Sprint's steps | Gain in steps | In time |")
    for group, cases in _GROUPS.items():
        gains = [
            speed_ups(case, track_of(case, args.data_dir, args.log_dir), args.seeds)
            for case in cases
            if case in args.cases
        ]
        if reached := [pair for pair in gains if pair[0]]:
            steps, time = map(statistics.geometric_mean, zip(*reached, strict=True))
            print(f"| {group}: {len(reached)} of {len(gains)} | | | {steps:.2f}× | {time:.2f}× |")


if __name__ == "__main__":
    main()
