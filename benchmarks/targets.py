"""Sets the suite's targets as the official ones were set, and keeps the tuned baseline.

For each workload: tune NAdamW at 0.75 of the step hint, rerun the best point on five new seeds,
and take the median of the final validation results. Finished trials are kept in a log, so the
script can be stopped and started again.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

import filelock
import numpy as np
from scipy.stats import qmc

from algoperf_shim.files import write_json
from algoperf_shim.results.targets import SUITE_FILE
from algoperf_shim.workloads import SUITE

from .race import Track

HORIZON = 0.75
RANGES = {  # All on a log scale.
    "learning_rate": (1e-3, 1e-1),
    "one_minus_beta1": (0.02, 0.4),
    "one_minus_beta2": (0.002, 0.2),
    "weight_decay": (1e-3, 0.5),
    "warmup_factor": (0.02, 0.3),
}
_BROAD, _NEAR, _MOST = 16, 8, 48  # Trials over the ranges, in each round near the best, and in all.
_REACH = 0.15  # How far a round looks from the best point, as a share of each range.
_TUNING_SEED, _SEEDS = 100, range(101, 106)  # Studies count from 0, so theirs are fresh.


def point_at(unit: np.ndarray) -> dict[str, float]:
    """Coordinates outside 0 to 1 extend the ranges."""
    pairs = zip(RANGES.items(), unit, strict=True)
    return {key: float(f"{low * (high / low) ** u:.3g}") for (key, (low, high)), u in pairs}


def final(track: Track, point: dict[str, float], seed: int, split: str = "validation") -> float:
    steps = int(HORIZON * track.workload.step_hint)
    return track.final({**point, "step_hint_factor": HORIZON}, seed, steps, split)


def tune(track: Track) -> tuple[dict[str, float], list[dict[str, float]]]:
    """Goes on until every key of the best point has tried values on both sides of it."""
    sequence = qmc.Halton(len(RANGES), rng=0)
    choose = max if track.workload.higher_is_better else min
    tried = sequence.random(_BROAD)
    while True:
        best = choose(tried, key=lambda u: final(track, point_at(u), _TUNING_SEED))
        inside = ((tried.min(axis=0) < best) & (best < tried.max(axis=0))).all()
        if inside and len(tried) > _BROAD:
            return point_at(best), [point_at(unit) for unit in tried]
        if len(tried) >= _MOST:
            raise SystemExit(f"The best point is still at an edge: {point_at(best)}. Widen RANGES.")
        tried = np.vstack([tried, best + _REACH * (2 * sequence.random(_NEAR) - 1)])


def set_target(name: str, data_dir: str | None, log_dir: Path) -> None:
    track = Track(name, data_dir, log_dir)
    track.workload.validation_target_value = math.nan  # No earlier target may end a trial.
    best, tried = tune(track)
    results = {
        split: [final(track, best, seed, split) for seed in _SEEDS]
        for split in ("validation", "test")
    }
    entry = {
        "metric": track.workload.target_metric_name,
        "higher_is_better": track.workload.higher_is_better,
        **{f"{split}_target": statistics.median(found) for split, found in results.items()},
        "hparams": best,
        "steps": int(HORIZON * track.workload.step_hint),
        "tuning_trials": len(tried),
        "ranges_tried": {k: [min(p[k] for p in tried), max(p[k] for p in tried)] for k in RANGES},
        "validation_by_seed": results["validation"],
    }
    with filelock.FileLock(log_dir / ".lock"):  # Workloads may be tuned side by side.
        write_json(
            SUITE_FILE,
            dict(sorted({**json.loads(SUITE_FILE.read_text()), name: entry}.items())),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=SUITE)
    parser.add_argument("--data_dir")
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/targets"))
    args = parser.parse_args()
    for name in args.workloads:
        set_target(name, args.data_dir, args.log_dir)


if __name__ == "__main__":
    main()
