"""What each part of sprint is worth, in steps to target on the workloads that it was made on."""

import argparse
import statistics
from pathlib import Path

from .race import Point, Track

WORKLOADS = ("adult", "mri", "fashion", "fsdd", "shakespeare")
_SEEDS = (0, 1, 2)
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
    "A new basis every 20 steps": ("sprint", {"precondition_frequency": 20}),
    "One rate for heads, biases and gains": (
        "sprint",
        {"head_rate_factor": 1, "rest_rate_factor": 1},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir")
    parser.add_argument("--log_dir", type=Path, default=Path("experiments/ablation"))
    args = parser.parse_args()
    steps: dict[str, list[float]] = {name: [] for name in VARIANTS}
    for workload in WORKLOADS:
        track = Track(workload, args.data_dir, args.log_dir)
        for name, variant in VARIANTS.items():
            curves = (track.curve(*variant, seed) for seed in _SEEDS)
            steps[name].append(statistics.median(map(track.steps, curves)))
    print("| |", " | ".join(WORKLOADS), "| Steps against sprint |")
    for name, row in steps.items():
        ratio = statistics.geometric_mean(a / b for a, b in zip(row, steps["Sprint"], strict=True))
        print(f"| {name} |", " | ".join(f"{x:g}" for x in row), f"| {ratio:.2f}× |")


if __name__ == "__main__":
    main()
