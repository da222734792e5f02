"""Sprint against NAdamW, tuned again, at ten times the horizon and at four times the width.

NAdamW is tuned at 0.75 of the step hint, from the suite's tuned point, one key at a time. The
target is its median final result on three more seeds, and its steps are those of the same runs.
That favours it, since two of them meet the target by construction. The results are kept in
scaled.json; remove a case from that file to tune it again.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

from algoperf_shim.files import write_json
from algoperf_shim.tuner.procedure import HORIZON

from .race import Point, Track

_BASELINES = Path(__file__).with_suffix(".json")
CASES = ("fashion_long", "shakespeare_long", "fashion_wide", "shakespeare_wide")
# Each key is multiplied by its factor for as long as that helps. If it never does, it is divided.
_MOVES = {"learning_rate": 0.5, "weight_decay": 0.4, "one_minus_beta1": 0.5, "warmup_factor": 0.4}
_TUNING_SEED, _TARGET_SEEDS, _SEEDS = 100, (101, 102, 103), (0, 1, 2)


def track_of(case: str, data_dir: str | None, log_dir: Path) -> Track:
    name, change = case.split("_")
    track = Track(name, data_dir, log_dir, case)
    workload = track.workload
    if change == "long":
        workload.step_hint *= 10
        workload.eval_period_steps *= 10
    else:
        heads = {"heads": 4 * workload.model.heads} if name == "shakespeare" else {}
        workload.model = workload.model.clone(width=4 * workload.model.width, **heads)
    workload.validation_target_value = math.nan  # Nothing ends a trial early.
    return track


def tuned(track: Track, steps: int) -> Point:
    def loss(point: Point) -> float:
        if point["warmup_factor"] >= 1:
            return math.inf
        value = track.final(point, _TUNING_SEED, steps)
        return -value if track.workload.higher_is_better else value

    best = {**track.workload.baseline, "step_hint_factor": HORIZON}
    for key, move in _MOVES.items():
        for factor in (move, 1 / move):
            start = best
            while loss(point := {**best, key: float(f"{best[key] * factor:.3g}")}) < loss(best):
                best = point
            if best is not start:
                break
    return best


def baseline(track: Track) -> Point:
    """NAdamW's tuned point, the target that it sets, and its median steps to that."""
    steps = int(HORIZON * track.workload.step_hint)
    point = tuned(track, steps)
    curves = [track.curve("nadamw", point, seed, max_global_steps=steps) for seed in _TARGET_SEEDS]
    track.workload.validation_target_value = target = statistics.median(c[-1][1] for c in curves)
    return {
        "hparams": point,
        "target": target,
        "steps": statistics.median(map(track.steps, curves)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=_SEEDS, help="for sprint")
    parser.add_argument("--data_dir")
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/scaled"))
    args = parser.parse_args()
    baselines = json.loads(_BASELINES.read_text())
    for case in args.cases:
        track = track_of(case, args.data_dir, args.log_dir)
        if case not in baselines:
            baselines[case] = baseline(track)
            write_json(_BASELINES, baselines)
        track.workload.validation_target_value = baselines[case]["target"]
        entry, hint = baselines[case], track.workload.step_hint
        ours = [track.race("sprint", None, s, max_global_steps=3 * hint // 2) for s in args.seeds]
        # One run gives NAdamW's seconds for a step. It need not reach the target for that.
        step, _, seconds = track.curve("nadamw", entry["hparams"], 0, max_global_steps=hint // 8)[
            -1
        ]
        gain = entry["steps"] / statistics.median(run.steps for run in ours)
        time = entry["steps"] * seconds / (step - 1) / statistics.median(r.seconds for r in ours)
        shown = ", ".join(run.shown for run in ours)
        print(f"| {case} | {entry['steps']:,} | {shown} | {gain:.2f}× | {time:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
