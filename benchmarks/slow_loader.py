"""What `echo_limit` gains when the loader takes four times as long as sprint's step."""

import argparse
import statistics
from pathlib import Path

from .race import Track
from .zoo.cases import SEEN, track_of

_CASES = ("plain", "deep", "post_norm", "lstm", "large_table", "siren")
_LAG = 4
# About 13 of the official speech batches fit into the buffer.
_POINTS = ({}, {"echo_limit": 4}, {"echo_limit": 4, "echo_buffer": 13})


def gains(track: Track, seeds: list[int]) -> list[float]:
    """Of each point that echoes, in seconds to the target. A miss gives 0."""
    hint = track.workload.step_hint
    step, _, seconds = track.curve("sprint", {}, seeds[0])[-1]
    loader_sec = _LAG * seconds / (step - 1)
    times: list[list[float]] = [[] for _ in _POINTS]
    for seed in seeds:
        for point, own in zip(_POINTS, times, strict=True):
            limit = hint * (_LAG if point else 1)
            run = track.race("sprint", point, seed, max_global_steps=limit, loader_sec=loader_sec)
            own.append(run.seconds if run.steps <= limit else float("inf"))
    without, *others = map(statistics.median, times)
    return [without / time for time in others]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=_CASES, help="of the zoo or of the suite")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--data_dir")
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/slow_loader"))
    args = parser.parse_args()
    print("| Case | Default buffer | 13 batches |")
    for case in args.cases:
        track = (track_of if case in SEEN else Track)(case, args.data_dir, args.log_dir)
        cells = (f"{gain:.2f}×" if gain else "miss" for gain in gains(track, args.seeds))
        print(f"| `{case}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
