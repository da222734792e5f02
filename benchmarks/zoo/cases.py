"""The zoo's cases by name, each with the NAdamW that `tune` found and the target that it sets."""

import argparse
import inspect
import json
import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import filelock

from algoperf_shim.files import write_json
from algoperf_shim.runner.entrants import TUNING_SEED
from algoperf_shim.tuner.campaign import Request, plan
from algoperf_shim.tuner.course import Course
from algoperf_shim.tuner.procedure import HORIZON

from ..race import Point, Track
from . import held_out, seen
from .data import Case

BASELINES = Path(__file__).with_name("baselines.json")
_TARGET_SEEDS = range(TUNING_SEED + 1, TUNING_SEED + 6)


def _references(module: ModuleType) -> dict[str, str]:
    classes = inspect.getmembers(module, lambda x: inspect.isclass(x) and issubclass(x, Case))
    return {
        re.sub("(?<=.)([A-Z])", r"_\1", name).lower(): f"{module.__file__}:{name}"
        for name, _ in classes
    }


SEEN, HELD_OUT = _references(seen), _references(held_out)
CASES = SEEN | HELD_OUT


def track_of(case: str, data_dir: str | None, log_dir: Path) -> Track:
    track, entry = Track(CASES[case], data_dir, log_dir, case), json.loads(BASELINES.read_text())
    track.workload.validation_target_value = entry[case]["target"]
    track.workload.baseline = entry[case]["hparams"]
    return track


def tuned_baseline(case: str, data_dir: str | None, log_dir: Path) -> Point:
    """As for the suite, the target is the median final result of the best point on five seeds."""
    options = {
        "submission_path": "nadamw",
        "data_dir": data_dir,
        "experiment_dir": str(log_dir),
        "experiment_name": case,
        "rng_seed": TUNING_SEED,
        "save_checkpoints": False,
    }
    track = Track(CASES[case], data_dir, log_dir, case)

    def run_here(courses: Sequence[Course]) -> list[str]:
        for course in courses:
            course.run(lambda step, result: None)
        return []

    (found,) = plan(Request([CASES[case]]), options).run(run_here)
    track.workload.validation_target_value = math.nan  # Nothing ends a trial early.
    point, steps = {**found.best.point, "step_hint_factor": HORIZON}, found.course.horizon
    results = [track.final(point, seed, steps) for seed in _TARGET_SEEDS]
    return {
        "hparams": found.best.point,
        "target": statistics.median(results),
        "tuning_trials": len(found.searched),
        "validation_by_seed": results,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Tunes NAdamW, and rewrites baselines.json.")
    parser.add_argument("cases", nargs="*", default=CASES, help=", ".join(CASES))
    parser.add_argument("--data_dir")
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/zoo_tuning"))
    args = parser.parse_args()
    for case in args.cases:
        print(case, entry := tuned_baseline(case, args.data_dir, args.log_dir), flush=True)
        with filelock.FileLock(args.log_dir / ".lock"):  # Cases may be tuned side by side.
            entries = {**json.loads(BASELINES.read_text()), case: entry}
            write_json(BASELINES, dict(sorted(entries.items())))


if __name__ == "__main__":
    main()
