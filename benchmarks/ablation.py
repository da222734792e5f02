"""What each part of sprint is worth, in steps to target on the workloads that it was made on."""

import argparse
from pathlib import Path

import numpy as np
from scipy import stats

from .race import Point, Track

WORKLOADS = ("adult", "mri", "fashion", "fsdd", "shakespeare")
_SEEDS = range(20, 26)
_NADAM = {"learning_rate": 0.013, "weight_decay": 0.3, "beta1": 0.88, "beta2": 0.93}
_AROUND_IT = {
    "schedule": "quadratic",
    "weight_decay_mask": "matrices",
    "weight_average": "growing",
    "average_span_factor": 0.12,
    "grad_clip": 1e-3,
    "epsilon": 1e-10,
}
VARIANTS: dict[str, tuple[str, Point]] = {
    "Sprint": ("sprint", {}),
    "NAdam in place of the tiled SOAP": ("nadamw", _NADAM | _AROUND_IT),
    "No average": ("sprint", {"average_span_factor": 1e-9}),
    "Cosine decay": ("sprint", {"schedule": "cosine"}),
    "Gradients as they come": ("sprint", {"grad_clip": None}),
    "Nesterov's share of the gradient": ("sprint", {"gradient_share": 0.12}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir")
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/ablation"))
    args = parser.parse_args()
    steps = np.zeros((len(VARIANTS), len(WORKLOADS), len(_SEEDS)))
    for column, workload in enumerate(WORKLOADS):
        track = Track(workload, args.data_dir, args.log_dir)
        for row, variant in enumerate(VARIANTS.values()):
            found = [track.steps(track.curve(*variant, seed)) for seed in _SEEDS]
            steps[row, column] = np.minimum(found, track.workload.step_hint)  # If it missed.
    print("| |", " | ".join(WORKLOADS), "| Steps against sprint |")
    for name, own in zip(VARIANTS, steps, strict=True):
        logs = np.log(own / steps[0]).ravel()
        ratio = np.exp(logs.mean())
        cells = (f"{x:.0f}" for x in stats.gmean(own, axis=1))
        print(f"| {name} |", " | ".join(cells), f"| {ratio:.2f} ± {ratio * stats.sem(logs):.2f} |")


if __name__ == "__main__":
    main()
