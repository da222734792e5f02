"""Part 1: each submission trains a small network here, and again in a process that has only a CPU.

As a module, this file is that process. It prints the losses of one submission.
"""

import dataclasses
import functools
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from algoperf_shim.runner.plan.loading import load_submission
from algoperf_shim.runner.trial.compiles import compiles
from algoperf_shim.workloads import shakespeare
from algoperf_shim.workloads.base import SmallWorkload
from submissions.core.workload import leaves_by_path
from submissions.optim import linalg

from ..driver import Driver
from .programs import as_on_accelerator
from .progress import PROBLEM, Part, Row

STEPS = 50
# The largest gap between the two loss curves, as a fraction of how far the CPU's loss fell. A GPU
# rounds differently even in float32, where it multiplies in TF32.
TOLERANCES = {"float32": 0.02, "bfloat16": 0.05, "fp8_hybrid": 0.1}
_ORTHOGONALITY_TOLERANCE = 1e-3  # What TF32 would leave, had it crept into a decomposition.
_USE_CHOLESKY = ("kl_soap", "sprint")
_PROGRAMS = ("train_step", "compute_gradients", "apply_gradients")


@dataclasses.dataclass
class _Log:
    """Stands in for the runner's logger."""

    rows: list[Mapping[str, float]] = dataclasses.field(default_factory=list)

    def append_scalar_metrics(self, metrics: Mapping[str, float], global_step: int) -> None:
        self.rows.append(metrics)


class _SquareLayers(nn.Module):
    @nn.compact
    def __call__(self, batch: Mapping[str, jax.Array], *_: object) -> jax.Array:
        x = batch["inputs"]
        dense = functools.partial(nn.Dense, x.shape[-1], kernel_init=nn.initializers.orthogonal())
        for _layer in range(2):
            x = nn.tanh(dense()(x))
        return dense(name="head")(x)


def _full_rank_workload(width: int) -> SmallWorkload:
    """Returns a classifier of random vectors, whose gradients are square and have full rank.

    With less than full rank, rounding would choose a part of each eigenbasis, and then even two
    runs on one CPU would drift apart.
    """

    class FullRank(shakespeare.Workload):
        model = _SquareLayers()

        def example_batch(self, batch_size: int) -> dict[str, Any]:
            shape = (batch_size, 16)
            return {
                "inputs": np.zeros((*shape, width), np.float32),
                "targets": np.zeros(shape, np.int32),
                "weights": np.ones(shape, np.float32),
            }

    return FullRank()


def part(submissions: Sequence[str], *, tiny: bool) -> Part:
    """Returns part 1, with a case for each submission."""
    cases = {name: functools.partial(_compare, name, tiny=tiny) for name in submissions}
    return Part(title="1. Agreement with the CPU", cases=cases)


def _train(name: str, precision: str, *, tiny: bool) -> tuple[_Log, Any]:
    """Returns the log and the optimizer's last state."""
    submission = load_submission(name)
    log = _Log()
    hyperparameters = {"precision": precision, "warmup_steps": 5, "log_period": 1}
    if "precondition_frequency" in submission.field_names:
        hyperparameters["precondition_frequency"] = 5
    workload = _full_rank_workload(width=32 if tiny else 128)
    workload.attach_metrics_logger(log)
    driver = Driver(submission.module, workload, batch_size=32, configuration=hyperparameters)
    driver.run(STEPS)
    state = jax.device_get(driver.trees["optimizer_state"]["optimizer"])
    driver.prepare_for_eval(STEPS, driver.rng)  # It writes the last row of the log.
    return log, state


def _losses_on_cpu(name: str, *, tiny: bool) -> dict[str, list[float]]:
    """Returns a submission's losses from a new process that sees only the CPU."""
    done = subprocess.run(
        [sys.executable, "-m", __name__, name, "tiny" if tiny else "full"],
        cwd=Path(__file__).resolve().parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(done.stdout)


def _compare(name: str, *, tiny: bool) -> list[Row]:
    rows = []
    for precision, expected in _losses_on_cpu(name, tiny=tiny).items():
        with as_on_accelerator(), compiles() as compiled:
            log, state = _train(name, precision, tiny=tiny)
        losses = np.array([row["loss"] for row in log.rows])
        row = {
            "Precision": precision,
            "Programs": ", ".join(p for p in _PROGRAMS if any(p in each for each in compiled)),
            "First loss": float(losses[0]),
            "Last loss": float(losses[-1]),
            "On the CPU": expected[-1],
            "Gap": float(np.abs(losses - expected).max() / np.ptp(expected)),
            "Skipped steps": log.rows[-1]["skipped_steps"],
        }
        if bases := _stacks_named("bases", state):
            row["Largest entry of QᵀQ − I"] = orthogonality_error(bases)
        if name in _USE_CHOLESKY:
            row["Failed Cholesky"] = failed_choleskys(_stacks_named("factors", state), bases)
        if problems := problems_of(row):
            row[PROBLEM] = "; ".join(problems)
        rows.append(row)
    return rows


def problems_of(row: Row) -> list[str]:
    """Returns what is wrong with a row. A NaN passes none of these checks."""
    checks = {
        "it differs from the CPU": row["Gap"] <= TOLERANCES[row["Precision"]],
        "it skipped steps": row["Skipped steps"] == 0,
        "an eigenbasis is not orthogonal": (
            row.get("Largest entry of QᵀQ − I", 0) <= _ORTHOGONALITY_TOLERANCE
        ),
        "a Cholesky factorisation fails": row.get("Failed Cholesky", 0) == 0,
    }
    return [problem for problem, passed in checks.items() if not passed]


def _stacks_named(field: str, state: Any) -> list[np.ndarray]:
    return [leaf for path, leaf in leaves_by_path(state).items() if field in path]


def orthogonality_error(bases: Sequence[np.ndarray]) -> float:
    """Returns the largest entry of |QᵀQ - I| in these stacks, computed in float64 on the host."""
    grams = [stack.astype(float).mT @ stack.astype(float) for stack in bases]
    return float(np.max([np.abs(gram - np.eye(gram.shape[-1])).max() for gram in grams]))


def failed_choleskys(factors: Sequence[np.ndarray], bases: Sequence[np.ndarray]) -> int:
    """Counts the Kronecker factors whose next update of the eigenbasis would fail.

    In training such a block keeps its old eigenbasis, and nothing shows it. So this repeats the
    update on the last state. A factor of zeros is padding or has had no gradient, and is left out.
    """
    count = 0
    for factor, basis in zip(factors, bases, strict=True):
        is_finite = np.isfinite(jax.jit(linalg.subspace_step)(factor, basis)).all(axis=(1, 2))
        count += int(np.sum(factor.any(axis=(1, 2)) & ~is_finite))
    return count


def _print_losses(name: str, size: str) -> None:
    logs = {precision: _train(name, precision, tiny=size == "tiny")[0] for precision in TOLERANCES}
    print(json.dumps({key: [row["loss"] for row in log.rows] for key, log in logs.items()}))


if __name__ == "__main__":
    _print_losses(name=sys.argv[1], size=sys.argv[2])
