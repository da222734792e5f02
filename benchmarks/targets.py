"""Sets the suite's targets as the official ones were set, and keeps the tuned baseline.

For each workload: tune NAdamW at 0.75 of the step hint, rerun the best point on five new seeds,
and take the median of the final validation results. Finished trials are kept in a log, so the
script can be stopped and started again.
"""

import argparse
import json
import math
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from scipy.stats import qmc

from algoperf_shim.files import write_json
from algoperf_shim.results.targets import SUITE_FILE
from algoperf_shim.runner.config import run_config
from algoperf_shim.runner.job import make_job
from algoperf_shim.runner.loop import TrialLoop
from algoperf_shim.runner.submission import load_submission
from algoperf_shim.workloads import SUITE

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


class Trials:
    def __init__(self, name: str, data_dir: str | None, log_dir: Path) -> None:
        config = run_config(workload=name, data_dir=data_dir, save_checkpoints=False)
        job = make_job(config, load_submission("nadamw"))
        self.workload: Any = job.workload
        self.steps = int(HORIZON * job.workload.step_hint)
        self._job = replace(job, max_global_steps=self.steps, eval_period_steps=self.steps)
        self._log = log_dir / f"{name}.json"
        self._done = json.loads(self._log.read_text()) if self._log.exists() else {}

    def result(self, point: dict[str, float], seed: int) -> dict[str, float]:
        """The final validation and test results. A trial that diverges gets the worst possible."""
        if (key := json.dumps([point, seed])) not in self._done:
            with tempfile.TemporaryDirectory() as folder:
                keys = {**point, "step_hint_factor": HORIZON}
                loop = TrialLoop(replace(self._job, seed=seed), keys, Path(folder), 0)
                results: list[Any] = []
                loop.run(lambda step, result: results.append(result))
            last, worst = (
                results[-1] or {},
                -math.inf if self.workload.higher_is_better else math.inf,
            )
            metric = self.workload.target_metric_name
            values = {s: last.get(f"{s}/{metric}", worst) for s in ("train", "validation", "test")}
            self._done[key] = {s: worst if math.isnan(v) else v for s, v in values.items()}
            write_json(self._log, self._done)
            print(key, self._done[key], flush=True)
        return self._done[key]


def tune(trials: Trials) -> tuple[dict[str, float], list[dict[str, float]]]:
    """Goes on until every key of the best point has tried values on both sides of it."""
    sequence = qmc.Halton(len(RANGES), rng=0)
    choose = max if trials.workload.higher_is_better else min
    tried = sequence.random(_BROAD)
    while True:
        best = choose(tried, key=lambda u: trials.result(point_at(u), _TUNING_SEED)["validation"])
        inside = ((tried.min(axis=0) < best) & (best < tried.max(axis=0))).all()
        if inside and len(tried) > _BROAD:
            return point_at(best), [point_at(unit) for unit in tried]
        if len(tried) >= _MOST:
            raise SystemExit(f"The best point is still at an edge: {point_at(best)}. Widen RANGES.")
        tried = np.vstack([tried, best + _REACH * (2 * sequence.random(_NEAR) - 1)])


def set_target(name: str, data_dir: str | None, log_dir: Path) -> None:
    trials = Trials(name, data_dir, log_dir)
    trials.workload.validation_target_value = math.nan  # No earlier target may end a trial.
    best, tried = tune(trials)
    results = [trials.result(best, seed) for seed in _SEEDS]
    entry = {
        "metric": trials.workload.target_metric_name,
        "higher_is_better": trials.workload.higher_is_better,
        **{f"{s}_target": statistics.median(r[s] for r in results) for s in ("validation", "test")},
        "hparams": best,
        "steps": trials.steps,
        "tuning_trials": len(tried),
        "ranges_tried": {k: [min(p[k] for p in tried), max(p[k] for p in tried)] for k in RANGES},
        "validation_by_seed": [result["validation"] for result in results],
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
    args.log_dir.mkdir(parents=True, exist_ok=True)
    for name in args.workloads:
        set_target(name, args.data_dir, args.log_dir)


if __name__ == "__main__":
    main()
