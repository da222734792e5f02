"""Tunes NAdamW, Muon or NorMuon on each case of `official_small`, and keeps the best points.

The ranges are narrower than `tune`'s own, which makes up for the fewer trials of the costly cases.
The widest decoder's Muon starts from the next narrower one's point, and NorMuon from Muon's. Each
then tries three rates. NAdamW's point also sets the target.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from algoperf_shim import api
from algoperf_shim.files import write_json
from algoperf_shim.runner.plan.presets import TUNING_SEED
from algoperf_shim.workloads import builtin_class, expanded

from .. import targets

_HERE = Path(__file__).parent
_SOURCES = {"muon": "muon", "normuon": "normuon.py"}
_TRIALS = {"small_lm_128": 15, "small_lm_256": 9, "small_lm_long": 12, "small_resnet_long": 15}
_RANGES = {
    "nadamw": {
        "learning_rate": (1.5e-3, 4e-2),
        "one_minus_beta1": (0.03, 0.2),
        "one_minus_beta2": (0.005, 0.05),
        "weight_decay": (0.02, 1),
        "warmup_factor": (0.05, 0.3),
    },
    "muon": {
        "learning_rate": (3e-3, 6e-2),
        "one_minus_momentum": (0.04, 0.25),
        "adam_rate_factor": (0.3, 3),
        "weight_decay": (0.02, 1),
        "warmup_factor": (0.02, 0.2),
    },
}
_RATE_SHARES = {"small_lm_128": 0.5, "small_lm_256": 0.25}  # Wider models want lower rates.


def space_for(rival: str, name: str) -> Any:
    is_widest = (rival, name) == ("muon", "small_lm_256")
    if rival == "normuon" or is_widest:
        start, factors = ("small_lm_128", (1, 0.65, 0.4)) if is_widest else (name, (1, 1.6, 0.6))
        point = json.loads((_HERE / "muon.json").read_text())["workloads"][start]["hparams"]
        rates = (float(f"{factor * point['learning_rate']:.3g}") for factor in factors)
        return [point | {"learning_rate": rate} for rate in rates]
    space: dict[str, Any] = {}
    for key, ends in _RANGES[rival].items():
        share = _RATE_SHARES.get(name, 1) if key == "learning_rate" else 1
        space[key] = {"min": ends[0] * share**0.5, "max": ends[1] * share, "scaling": "log"}
    if builtin_class(name).target_metric_name == "accuracy":
        space["label_smoothing"] = {"feasible_points": [0, 0.1, 0.2]}
    return space


def tune(rival: str, name: str, data_dir: str | None, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(space := folder / f"{rival}_space.json", content := space_for(rival, name))
    trials = None if isinstance(content, list) else _TRIALS.get(name, 21)
    search: dict[str, Any] = {"tuning_search_space": str(space), "num_tuning_trials": trials}
    if rival == "nadamw":
        targets.keep(name, targets.entry_for(name, data_dir, folder, **search))
        return
    source, file = _SOURCES[rival], _HERE / f"{rival}.json"
    path = str(_HERE / source) if source.endswith(".py") else source
    search |= {"data_dir": data_dir, "experiment_dir": folder, "launch": api.Launch(jobs=0)}
    (found,) = api.tune(path, name, **search).findings
    points = json.loads(file.read_text())["workloads"] if file.exists() else {}
    points[name] = {"hparams": found.best.point, "tuning_trials": len(found.searched)}
    head = {"submission_path": source, "name": f"tuned_{rival}", "tuning_seed": TUNING_SEED}
    write_json(file, head | {"workloads": dict(sorted(points.items()))})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rival", choices=["nadamw", *_SOURCES])
    parser.add_argument("workloads", nargs="*", default=["official_small"])
    parser.add_argument("--data_dir")
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/rivals"))
    args = parser.parse_args()
    for name in expanded(args.workloads):
        tune(args.rival, name, args.data_dir, args.log_dir / name)


if __name__ == "__main__":
    main()
