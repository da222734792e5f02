"""Checks sprint's rules for the run's length: at each length, it halves and doubles each value."""

import argparse
import statistics
from pathlib import Path

from algoperf_shim import api
from submissions.optim.sprint import hyperparameters_for

from .measure import describe_machine

_VALUES = ("learning_rate", "weight_decay", "beta1", "factor_decay", "average_span_factor")
_FACTORS = (0.5, 2)


def changed(name: str, factor: float, steps: int) -> dict[str, float]:
    """Returns the hyperparameters that multiply a value, or a decay's distance from 1."""
    usual = getattr(hyperparameters_for(steps), name)
    if name not in ("beta1", "factor_decay"):
        return {name: factor * usual}
    complement = factor * (1 - usual)
    if name == "beta1":
        return {name: 1 - complement}
    return {
        "beta2": max(1 - complement, hyperparameters_for(steps).beta1),
        "factor_decay": 1 - complement,
        "precondition_frequency": round(1 / complement),
    }


def final_losses(args: argparse.Namespace, steps: int) -> list[float]:
    """Returns the mean final validation loss of the rules, and then of each change."""
    changes = [{}, *(changed(x, factor, steps) for x in args.values for factor in _FACTORS)]
    labels = [f"change_{number}" for number in range(len(changes))]
    done = api.study(
        dict.fromkeys(labels, "sprint"),
        args.workload,
        hparams={
            f"{label}:{name}": value
            for label, change in zip(labels, changes, strict=True)
            for name, value in change.items()
        },
        step_hint=steps,
        eval_period_steps=steps,
        stop_at_target=False,
        num_studies=args.seeds,
        rng_seed=20,
        jobs=args.jobs,
        data_dir=args.data_dir,
        experiment_dir=args.experiment_dir / str(steps),
    )
    return [
        statistics.mean(row["validation"] for row in done.rows if row["submission"] == label)
        for label in labels
    ]


def main() -> None:
    """Prints, for each length, how halving and doubling each value changes the final loss."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", type=int, default=[400, 1600, 6400, 25_600])
    parser.add_argument("--workload", default="dictionary_lm_32_batch8")
    parser.add_argument("--values", nargs="+", choices=_VALUES, default=_VALUES)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--data_dir")
    parser.add_argument("--experiment_dir", type=Path, default=Path("experiments/ladder"))
    args = parser.parse_args()
    describe_machine()
    print(f"| Steps | Loss | {' | '.join(f'`{value}`' for value in args.values)} |")
    print("|---" * (len(args.values) + 2) + "|")
    for steps in args.steps:
        usual, *others = final_losses(args, steps)
        gaps = [f"{loss - usual:+.3f}" for loss in others]
        cells = [f"{half}, {double}" for half, double in zip(gaps[::2], gaps[1::2], strict=True)]
        print(f"| {steps:,} | {usual:.3f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
