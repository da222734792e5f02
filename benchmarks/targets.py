"""Sets workloads' targets as the official ones were set, and keeps the tuned NAdamW.

It tunes NAdamW, runs the best configuration on five new seeds, and takes the median of the final
results.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from algoperf_shim import api
from algoperf_shim.files import write_json
from algoperf_shim.results.targets import SUITE_FILE
from algoperf_shim.runner.plan.settings_files import TUNING_SEED
from algoperf_shim.tuner.quasi_random import TRIAL_FRACTION
from algoperf_shim.workloads import expanded


def entry_for(name: str, data_dir: str | None, folder: Path, **search: Any) -> dict[str, object]:
    """Tunes NAdamW on a workload, and returns its entry for `targets.json`."""
    shared = {"data_dir": data_dir, "jobs": 0}
    tuned = api.tune("nadamw", name, experiment_dir=folder, **search, **shared)
    (found,) = tuned.findings
    steps = found.search.steps
    tried = [result.configuration for result in found.searched]
    reruns = api.study(
        tuned,
        name,
        num_studies=5,
        rng_seed=TUNING_SEED + 1,
        hparams={"step_hint_factor": TRIAL_FRACTION},
        max_global_steps=steps,
        eval_period_steps=steps,
        stop_at_target=False,
        experiment_dir=folder / "reruns",
        **shared,
    )
    results = [row["validation"] for row in reruns.rows]
    return {
        "metric": found.search.objective.metric,
        "higher_is_better": found.search.objective.higher_is_better,
        "validation_target": statistics.median(results),
        "hparams": found.best.configuration,
        "steps": steps,
        "tuning_trials": len(tried),
        "ranges_tried": {k: [f(p[k] for p in tried) for f in (min, max)] for k in tried[0]},
        "validation_by_seed": results,
    }


def keep(name: str, entry: dict[str, object]) -> None:
    """Writes a workload's entry into `targets.json`."""
    entries = json.loads(SUITE_FILE.read_text()) | {name: entry}
    write_json(SUITE_FILE, dict(sorted(entries.items())))


def main() -> None:
    """Runs the benchmark with the arguments of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["suite"])
    parser.add_argument("--data_dir")
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/targets"))
    parser.add_argument(
        "--stop_early", action="store_true", help="Stop lagging trials, as `tune` does."
    )
    args = parser.parse_args()
    for name in expanded(args.workloads):
        keep(name, entry_for(name, args.data_dir, args.log_dir / name, stop_early=args.stop_early))


if __name__ == "__main__":
    main()
