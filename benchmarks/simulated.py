"""Trains on a simulated clock, on which a step takes a second and the loader a given time."""

import math
from typing import Any, NamedTuple

import jax

from algoperf_shim.runner.trial.calls import Calls
from algoperf_shim.runner.trial.slow_loader import SlowLoader
from algoperf_shim.workloads.base import SmallWorkload
from submissions import sprint

_BUFFER = 0.4  # The fraction of an epoch of speech data that the official host can hold, at least.


class Evaluation(NamedTuple):
    """An evaluation holds the metric, with the simulated time and the step of its measurement."""

    seconds: float
    steps: int
    metric: float


class Clock:
    """This clock advances only when it is told to sleep."""

    now = 0.0

    def read(self) -> float:
        """Returns the simulated time in seconds."""
        return self.now

    def sleep(self, seconds: float) -> None:
        """Advances the simulated time."""
        self.now += seconds


def curve(
    workload: SmallWorkload,
    data_dir: str | None,
    hparams: dict[str, Any],
    seed: int,
    lag: float,
    seconds: float,
    target: float | None = None,
) -> list[Evaluation]:
    """Runs sprint until it meets `target` or `seconds` are over. Evaluations take no time."""
    data_rng, model_rng, optimizer_rng, rng = jax.random.split(jax.random.PRNGKey(seed), 4)
    size = workload.default_batch_size
    clock = Clock()
    evaluations = []
    queue = workload._build_input_queue(data_rng, "train", data_dir, size)
    queue = SlowLoader(queue, lag, clock.read, clock.sleep) if lag else queue
    workload.max_allowed_runtime_sec, workload.eval_period_time_sec = seconds, 0
    hparams = {"echo_buffer": math.ceil(_BUFFER * workload.num_train_examples / size), **hparams}
    calls = Calls(sprint, workload, hparams, model_rng, optimizer_rng)
    if calls.trial.echo:
        calls.trial.echo.clock = clock.read
    step = 0
    while clock.now < seconds:
        key = jax.random.fold_in(rng, step)
        batch = calls.data_selection(queue, step, key)
        calls.update_params(batch, step, key, {"accumulated_submission_time": clock.now})
        clock.sleep(1)
        if (step := step + 1) % workload.eval_period_steps == 0:
            calls.prepare_for_eval(step, key)
            metrics = workload._eval_model_on_split(
                split="validation",
                num_examples=0,
                global_batch_size=workload.eval_batch_size,
                params=calls.params,
                model_state=calls.model_state,
                rng=key,
                data_dir=data_dir,
            )
            evaluations.append(Evaluation(clock.now, step, metrics[workload.target_metric_name]))
            if target is not None and workload._meets(evaluations[-1].metric, target):
                break
    return evaluations
