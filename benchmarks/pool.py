"""One study of every submission on the suite, and its table. Other flags go to `study`.

The defaults of sprint's rivals are for runs a hundred times as long. Each gets a warm-up of 0.1,
the model's own dropout and no smoothing. The strongest also get the best rate on a ladder of
factors of two, found on a seed of its own, and three seeds in the study. The others get one seed.
"""

import argparse
import functools
import json
import math
import subprocess
import sys
from pathlib import Path

from algoperf_shim.results.logs import read_logs
from algoperf_shim.results.scoring import Scores, score
from algoperf_shim.runner.loading import builtin_names
from algoperf_shim.workloads import SUITE

from .race import Point, Track

_TUNED_ON, _SEED = ("adult", "fashion", "fsdd", "tox21"), 200  # The four that run fastest.
_UNTOUCHED = ["sprint", "tuned_nadamw"]  # These keep their own settings.
_STRONGEST = ["schedule_free", "muon", "soap", "ademamix", "shampoo"]
_FIRST_SEED = 10
_USUAL_RATE = 0.012
_OTHER_RATES = {
    "lamb": 0.03,
    "lion": 0.002,
    "momentum": 0.1,
    "nesterov": 0.1,
    "board_nadamw": 0.024,
    "board_muon": 0.002,
}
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


def rival_modules(leaderboard: Path | None, log_dir: Path) -> dict[str, str]:
    rivals = {name: name for name in builtin_names() if name != "sprint"}
    if leaderboard:
        for name, folder in _ENTRIES.items():
            entry = leaderboard.resolve() / "submissions/self_tuning" / folder / "submission.py"
            rivals[name] = str(log_dir / f"{name}.py")
            Path(rivals[name]).write_text(_WRAPPER.format(path=str(entry)))
    return rivals


def print_table(scores: Scores, rates: dict[str, float]) -> None:
    print("| Submission | Rate | Seeds | Score |", " | ".join(SUITE), "|")
    for name, points in scores.ranking().items():
        steps = (scores.time(name, workload) for workload in SUITE)
        cells = " | ".join("-" if n == math.inf else f"{n:,.0f}" for n in steps)
        rate, seeds = rates.get(name, "its own"), len(scores.by_study(name, SUITE[0]))
        print(f"| `{name}` | {rate} | {seeds} | {points:.3f} | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="these rivals")
    parser.add_argument("--strongest", nargs="+", default=_STRONGEST, help="the rivals to tune")
    parser.add_argument("--leaderboard", type=Path, help="a checkout, for its NAdamW and Muon")
    parser.add_argument("--data_dir")
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/pool"))
    parser.add_argument("--experiment_dir", type=Path, default=Path("experiments/study"))
    args, study_flags = parser.parse_known_args()
    study_flags += [f"--data_dir={args.data_dir}"] * bool(args.data_dir)
    tracks = [Track(name, args.data_dir, args.log_dir) for name in _TUNED_ON]
    modules = rival_modules(args.leaderboard, args.log_dir)
    rates = {name: _OTHER_RATES.get(name, _USUAL_RATE) for name in args.only or modules}
    strongest = [name for name in args.strongest if name in rates]
    for name in strongest:
        rates[name] = best_rate(modules[name], rates[name], tracks)
        print(f"{name}: {rates[name]:g}", flush=True)

    def study(rivals: list[str], studies: int) -> None:
        flags = [
            f"--submissions={','.join([*_UNTOUCHED, *(modules[name] for name in rivals)])}",
            f"--experiment_dir={args.experiment_dir}",
            f"--num_studies={studies}",
            f"--rng_seed={_FIRST_SEED}",
            *(
                f"--hparam={name}:{key}={json.dumps(value)}"
                for name in rivals
                for key, value in point_at(rates[name]).items()
            ),
        ]
        command = [sys.executable, "-m", "algoperf_shim", "study", *flags, *study_flags]
        subprocess.run(command, check=True)

    study(list(rates), 1)
    study(strongest, 3)
    print_table(score(read_logs(args.experiment_dir), "self", "steps"), rates)


if __name__ == "__main__":
    main()
