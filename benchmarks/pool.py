"""Runs every rival of sprint on the suite, each at its best single rate. Other flags go to `study`.

Their defaults are for runs a hundred times as long. Each gets a warm-up of 0.1, the model's own
dropout, no smoothing, and the best rate on a ladder of factors of two, on a seed of its own.
"""

import argparse
import functools
import json
import math
import subprocess
import sys
from pathlib import Path

from algoperf_shim.runner.loading import builtin_names

from .race import Point, Track

_TUNED_ON, _SEED = ("adult", "fashion", "fsdd", "tox21"), 200  # The four that run fastest.
_FIRST_RATES = {"lamb": 0.03, "lion": 0.002, "momentum": 0.1, "nesterov": 0.1, "board_muon": 1e-3}
_ENTRIES = {"board_nadamw": "nadamw_baselinev05", "board_muon": "muon"}
# An entry reads its constant HPARAMS, whatever it is passed.
_WRAPPER = """\
from pathlib import Path
from algoperf_shim.importing import import_file

entry = import_file(Path({path!r}))
get_batch_size, data_selection = entry.get_batch_size, entry.data_selection
update_params, prepare_for_eval = entry.update_params, entry.prepare_for_eval

def init_optimizer_state(workload, params, model_state, hyperparameters, rng):
    entry.HPARAMS.update(hyperparameters._asdict())
    return entry.init_optimizer_state(workload, params, model_state, None, rng)
"""


def point_at(rate: float) -> Point:
    return {"learning_rate": rate, "warmup_factor": 0.1, "dropout_rate": None, "label_smoothing": 0}


def best_rate(submission: str, rate: float, tracks: list[Track]) -> float:
    def share(track: Track, rate: float) -> float:
        """Of the step hint. A miss counts as all of it, and more the wider it is."""
        curve, workload = track.curve(submission, point_at(rate), _SEED), track.workload
        shortfall = abs(curve[-1][1] / workload.validation_target_value - 1)
        return min(track.steps(curve) / workload.step_hint, 1.1 + shortfall, 9)

    @functools.cache
    def cost(rate: float) -> float:
        return math.prod(share(track, rate) for track in tracks)

    for factor in (2, 0.5):
        while cost(rate * factor) < cost(rate):
            rate *= factor
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="these rivals")
    parser.add_argument("--leaderboard", type=Path, help="a checkout, for its NAdamW and Muon")
    parser.add_argument("--data_dir")
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/pool"))
    args, study_flags = parser.parse_known_args()
    tracks = [Track(name, args.data_dir, args.log_dir) for name in _TUNED_ON]
    rivals = {name: name for name in builtin_names() if name != "sprint"}
    for name, folder in _ENTRIES.items() if args.leaderboard else ():
        entry = args.leaderboard.resolve() / "submissions/self_tuning" / folder / "submission.py"
        rivals[name] = str(args.log_dir / f"{name}.py")
        Path(rivals[name]).write_text(_WRAPPER.format(path=str(entry)))
    study_flags += [f"--data_dir={args.data_dir}"] * bool(args.data_dir)
    for name in args.only or rivals:
        rate = best_rate(rivals[name], _FIRST_RATES.get(name, 0.012), tracks)
        print(f"{name}: {rate:g}", flush=True)
        keys = [f"--hparam={key}={json.dumps(value)}" for key, value in point_at(rate).items()]
        study = [sys.executable, "-m", "algoperf_shim", "study", f"--submissions={rivals[name]}"]
        subprocess.run([*study, *keys, *study_flags], check=True)


if __name__ == "__main__":
    main()
