"""How good the point is that `tune` found for NAdamW, and whether Optuna's TPE finds a better one.

The stored point and the new one run to the target on nine seeds that no search has seen.
"""

import argparse
import statistics
from pathlib import Path

from algoperf_shim.runner.entrants import TUNING_SEED
from algoperf_shim.runner.loading import load_submission
from algoperf_shim.runner.presets import read_preset
from algoperf_shim.tuner.procedure import BROAD, HORIZON, NEAR
from algoperf_shim.tuner.ranges import around_defaults

from .race import Track

_SEEDS = range(9)


def by_tpe(track: Track, sampler_seed: int) -> list[float]:
    """Each trial's loss, in the ranges and on the seed that `tune` has."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    steps = int(HORIZON * track.workload.step_hint)
    ranges = around_defaults(load_submission("nadamw"), steps)
    sign = -1 if track.workload.higher_is_better else 1

    def loss(trial: optuna.Trial) -> float:
        point = {k: trial.suggest_float(k, r.low, r.high, log=True) for k, r in ranges.items()}
        return sign * track.final({**point, "step_hint_factor": HORIZON}, TUNING_SEED, steps)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=sampler_seed))
    study.optimize(loss, n_trials=BROAD + NEAR)
    return [trial.value for trial in study.trials]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", help="the tuned.json of a search for nadamw")
    parser.add_argument("--tpe", type=int, default=0, help="repeat TPE's search so many times")
    parser.add_argument("--data_dir")
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/search"))
    args = parser.parse_args()
    for name, setting in read_preset(args.settings).by_workload.items():
        track = Track(name, args.data_dir, args.log_dir)
        for label, point in (("stored", track.workload.baseline), ("tune", setting.hparams)):
            steps = [track.steps(track.curve("nadamw", point, seed)) for seed in _SEEDS]
            print(f"{name}, {label}: median {statistics.median(steps)} of {steps}", flush=True)
        for seed in range(args.tpe):
            losses = by_tpe(track, seed)
            best = [f"{min(losses[:count]):.4f} after {count}" for count in (BROAD, BROAD + NEAR)]
            print(f"{name}, TPE's final validation loss: {', '.join(best)} trials", flush=True)


if __name__ == "__main__":
    main()
