"""Sets the suite's targets as the official ones were set, and keeps the tuned baseline.

For each workload: tune NAdamW with the code of `algoperf-shim tune`, rerun the best point on five
new seeds, and take the median of the final validation results. Finished trials are kept, so the
script can be stopped and started again.
"""

import argparse
import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

import filelock

from algoperf_shim.files import write_json
from algoperf_shim.results.tables import read_columns
from algoperf_shim.results.targets import SUITE_FILE
from algoperf_shim.runner.entrants import TUNING_SEED
from algoperf_shim.tuner.campaign import Request, plan
from algoperf_shim.tuner.course import Course
from algoperf_shim.tuner.procedure import edges
from algoperf_shim.tuner.ranges import Space
from algoperf_shim.workloads import SUITE

_RERUNS = 5


def final(course: Course, split: str) -> float:
    column, log = f"{split}/{course.metric}", course.trial_folder(1) / "eval_measurements.csv"
    return read_columns(log, [column], print)[column][-1]


def set_target(name: str, data_dir: str | None, log_dir: Path, stop_early: bool) -> None:
    options = {
        "submission_path": "nadamw",
        "data_dir": data_dir,
        "experiment_dir": str(log_dir),
        "experiment_name": name,
        "rng_seed": TUNING_SEED,
        "save_checkpoints": False,
    }
    campaign = plan(Request([name], stop_early=stop_early), options)
    job = campaign.courses[0].job()

    def run_here(courses: Sequence[Course]) -> list[str]:
        for course in courses:
            course.run(lambda step, result: None, job)
        return []

    (found,) = campaign.run(run_here)
    search, best, tried = found.course, found.best.point, [r.point for r in found.searched]
    if edges(best, tried):
        raise SystemExit(f"The best point is still at an edge: {best}. Widen its range.")
    reruns = [
        dataclasses.replace(
            search,
            folder=campaign.folder / f"study_{n}" / search.folder.name,
            options=search.options | {"rng_seed": TUNING_SEED + n},
            space=Space(listed=[best]),
        )
        for n in range(1, _RERUNS + 1)
    ]
    run_here(reruns)
    results = {split: [final(c, split) for c in reruns] for split in ("validation", "test")}
    entry = {
        "metric": search.metric,
        "higher_is_better": search.higher_is_better,
        **{f"{split}_target": statistics.median(values) for split, values in results.items()},
        "hparams": best,
        "steps": search.horizon,
        "tuning_trials": len(tried),
        "ranges_tried": {k: [min(p[k] for p in tried), max(p[k] for p in tried)] for k in best},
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
    parser.add_argument("--stop_early", action="store_true", help="as `tune` does by default")
    args = parser.parse_args()
    for name in args.workloads:
        set_target(name, args.data_dir, args.log_dir, args.stop_early)


if __name__ == "__main__":
    main()
