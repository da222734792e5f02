"""Steps to a validation target, many trials to a process and so to a compile.

A trial here takes the same steps as in a study with the same seed. Finished trials are kept in a
log, so a script that uses this can be stopped and started again.
"""

import json
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from algoperf_shim.files import write_json
from algoperf_shim.runner.config import run_config
from algoperf_shim.runner.job import make_job
from algoperf_shim.runner.loading import load_submission
from algoperf_shim.runner.loop import TrialLoop

Point = dict[str, Any]
# Each evaluation's step, its validation metric, and the seconds since the first step.
Curve = list[tuple[int, float, float]]


class Finish(NamedTuple):
    """The steps are infinite after a miss. The seconds leave out the first step and its compile."""

    steps: float
    seconds: float

    @property
    def shown(self) -> str:
        return "miss" if self.steps == math.inf else f"{self.steps:,.0f}"


class Track:
    """One workload, with no time limit. Change `workload` before the first trial, if at all."""

    def __init__(self, workload: str, data_dir: str | None, log_dir: Path, name: str = "") -> None:
        config = run_config(workload=workload, data_dir=data_dir, save_checkpoints=False)
        self._job = make_job(config, load_submission("nadamw"))
        self.workload: Any = self._job.workload
        self.workload.max_allowed_runtime_sec = 1e9
        self.workload.eval_model = self._evaluate
        log_dir.mkdir(parents=True, exist_ok=True)
        self._log = log_dir / f"{name or workload}.json"

    def _evaluate(self, size: int, params: Any, state: Any, rng: Any, data: str, *_: Any) -> Point:
        metrics = self.workload._eval_model_on_split(
            "validation", 0, size, params, state, rng, data
        )
        return {f"validation/{name}": value for name, value in metrics.items()}

    def _finished(self) -> dict[str, Curve]:
        return json.loads(self._log.read_text()) if self._log.exists() else {}

    def curve(self, submission: str, point: Point | None, seed: int, **limits: float) -> Curve:
        """`limits` may set `max_global_steps` and `eval_period_steps`."""
        key = json.dumps([submission, point, seed, limits], sort_keys=True)
        if key in self._finished():
            return self._finished()[key]
        options: Point = {
            "max_global_steps": self.workload.step_hint,
            "eval_period_steps": self.workload.eval_period_steps,
            **limits,
        }
        job = replace(self._job, submission=load_submission(submission), seed=seed, **options)
        metric, results = f"validation/{self.workload.target_metric_name}", []
        with tempfile.TemporaryDirectory() as folder:
            TrialLoop(job, point, Path(folder), 0).run(
                lambda step, result: results.append((step, result)) if result else None
            )
        start = results[0][1]["score"]
        curve = [(step, float(r[metric]), r["score"] - start) for step, r in results]
        with filelock.FileLock(self._log.with_suffix(".lock")):
            write_json(self._log, {**self._finished(), key: curve})
        return curve

    def final(self, point: Point, seed: int, steps: int) -> float:
        """Returns NAdamW's result after `steps`, or the worst possible one if it diverges."""
        limits = {"max_global_steps": steps, "eval_period_steps": steps}
        value = self.curve("nadamw", point, seed, **limits)[-1][1]
        worst = -math.inf if self.workload.higher_is_better else math.inf
        return worst if math.isnan(value) else value

    def steps(self, curve: Curve) -> float:
        """To the target, or infinity."""
        target = self.workload.validation_target_value
        return next((s for s, value, *_ in curve if self.workload._meets(value, target)), math.inf)

    def race(self, submission: str, point: Point | None, seed: int, **limits: float) -> Finish:
        """A trial ends at its target, so the seconds are those to the target, or to its end."""
        curve = self.curve(submission, point, seed, **limits)
        return Finish(self.steps(curve), curve[-1][2])
