"""One trial: the official runner's loop and calls, with a clock that waits for the device."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from submissions.core.schedule import phases_of

from ... import hosts, spec
from ...files import JsonObject
from ...results.divergence import validation_loss
from ...workloads.batches import Batch
from ..plan.job import Job
from ..plan.search_space import Configuration
from ..plan.tuning import under_step_limit
from ..store import checkpoint
from ..store.dashboard import Dashboard
from ..store.logger import MetricsLogger, Row, rows_at
from ..store.restore import restore
from .calls import Calls
from .clock import Clock
from .plateau import PlateauCheck
from .progress import SCHEDULE_OVER, STOPPED_EARLY, CountedQueue, Outcome, Progress, outcome_of
from .slow_loader import SlowLoader

# Called between steps, off the clock, with the step count and the evaluation just made, if any.
OnStep = Callable[[int, dict[str, float] | None], None]


@jax.jit
def _step_keys(rng: jax.Array, step: int) -> tuple[jax.Array, ...]:
    """Returns the official keys for data selection, the update, preparing and evaluating."""
    return tuple(jax.random.split(jax.random.fold_in(rng, step), 4))


class TrialLoop:
    """Runs one trial, from the folder's newest checkpoint if it has one.

    With `clear_folder`, the trial starts from the beginning and leaves the folder alone until its
    first step and evaluation have worked. Then it calls that function, and starts to write.
    """

    def __init__(
        self,
        job: Job,
        configuration: Configuration | None,
        folder: Path,
        preemption_count: int,
        clear_folder: Callable[[], None] | None = None,
    ) -> None:
        self._job = job
        self._configuration = configuration
        self._folder = folder
        self._clear_folder = clear_folder
        self._workload = job.workload
        root = jax.random.split(jax.random.PRNGKey(job.seed))[0]
        data_rng, optimizer_rng, self._model_rng, self._rng = jax.random.split(root, 4)
        queue = self._workload._build_input_queue(
            data_rng, "train", data_dir=job.data_dir, global_batch_size=job.batch_size
        )
        saved = None if clear_folder else hosts.on_first(checkpoint.load_latest, folder)
        if job.max_global_steps:
            configuration = under_step_limit(configuration, job.submission, job.workload)
        self._calls = Calls(
            module=job.submission.module,
            workload=job.workload,
            configuration=configuration,
            model_rng=self._model_rng,
            optimizer_rng=optimizer_rng,
            self_tuning=job.tuning_ruleset == "self",
        )
        self._progress, self._rows, plateau_state = self._resume(saved)
        self._clock = Clock(resumed=self._progress.global_step > 0)
        self._plateau_check = PlateauCheck(job, self._calls, plateau_state)
        self._progress.preemption_count = preemption_count
        self._queue: Iterator[Batch] = CountedQueue(queue, self._progress)
        if job.loader_sec:
            self._queue = SlowLoader(self._queue, job.loader_sec, self._clock.now)
        evaluations = (row.values for row in self._rows if row.is_eval)
        self._calls.eval_results = [(values["global_step"], values) for values in evaluations]

    def _resume(
        self, saved: checkpoint.Checkpoint | None
    ) -> tuple[Progress, list[Row], JsonObject]:
        if saved is None:
            return Progress(), [], {}
        self._calls.trees = restore(saved, self._calls.trees)
        self._calls.resume(saved.progress)
        progress = Progress(**saved.progress["loop"])
        progress.train_state.update(training_complete=False, last_eval_time=time.time())
        rows = hosts.on_first(rows_at, self._folder, saved.progress)
        return progress, rows, saved.progress.get("standstill", {})

    def run(self, on_step: OnStep, dashboard: Dashboard | None = None) -> Outcome:
        """Trains until the trial ends, and returns the outcome. `on_step` follows each step."""
        progress = self._progress
        steps = min(self._job.max_global_steps or math.inf, self._workload.step_hint)
        period = next(period for period in (500, 100, 50, 10, 5, 1) if period <= max(steps / 50, 1))
        self._logger = MetricsLogger(None, self._rows, dashboard, period)
        try:
            if not self._clear_folder:
                self._start_writing()
            self._workload.attach_metrics_logger(self._logger)
            self._wait()
            self._start = time.perf_counter() - progress.total_duration
            while (end := self._end()) is None:
                result = self._iterate()
                on_step(progress.global_step, result)
            score = {"score": progress.train_state["accumulated_submission_time"]}
            self._logger.append_scalar_metrics(
                score, progress.global_step, progress.preemption_count
            )
        finally:
            self._logger.finish()
            self._workload.attach_metrics_logger(None)
        rows = self._logger.rows
        ending, message = end
        outcome = outcome_of(
            progress,
            ending=ending,
            message=message,
            rows=rows,
            workload=self._workload,
            untrained_loss=self._untrained_loss,
        )
        return dataclasses.replace(outcome, schedule_steps=self._schedule_steps())

    def _schedule_steps(self) -> int | None:
        """Returns the step at which the learning rate stops falling, if there is such a step."""
        trial = self._calls.trial
        if trial is None or trial.settings.schedule in ("constant", "inverse"):
            return None
        timeline = phases_of(trial.settings, self._workload)
        return int(timeline.warmup + timeline.stable + timeline.decay)

    def _untrained_loss(self) -> float:
        """Returns the validation loss of the weights with which the trial began."""
        job = self._job
        (params, model_state) = self._workload.init_model_fn(self._model_rng)
        metrics = self._workload.eval_model(
            job.eval_batch_size, params, model_state, self._rng, job.data_dir, None, 0
        )
        loss = validation_loss(hosts.on_first(dict, jax.device_get(metrics)))
        return math.nan if loss is None else float(loss)

    def _start_writing(self) -> None:
        hosts.on_first(self._logger.write_to, self._folder)

    def _end(self) -> tuple[str, str | None] | None:
        """Returns the ending and its message, or `None` while the trial goes on."""
        if ending := self._progress.ending(self._job.max_global_steps):
            return ending, self._progress.stop_message
        if reason := self._plateau_check.reason:
            return SCHEDULE_OVER, reason
        results, pruner = self._calls.eval_results, self._job.pruner
        if pruner and results and results[-1][0] == self._progress.global_step:
            step, result = results[-1]
            reason = pruner(step, result)
        return (STOPPED_EARLY, reason) if reason else None

    def _iterate(self) -> dict[str, float] | None:
        progress, state = self._progress, self._progress.train_state
        state["last_step_end_time"] = time.time()
        data_rng, update_rng, prepare_rng, eval_rng = _step_keys(self._rng, progress.global_step)
        self._timed(self._update, data_rng, update_rng)
        # Echoes belong to their fresh batch's step, so that no budget of steps counts them.
        while self._calls.is_echo_due and progress.stop_message is None:
            progress.echoed_batches += 1
            echo_data_rng, echo_update_rng, _, _ = _step_keys(update_rng, progress.echoed_batches)
            self._timed(self._update, echo_data_rng, echo_update_rng)
        progress.global_step += 1
        state["training_complete"] = progress.ending(self._job.max_global_steps) is not None
        (is_due,) = hosts.agree(self._is_eval_due())
        is_plateau_check_due = self._plateau_check.is_due(progress.global_step)
        if not (state["training_complete"] or is_due or is_plateau_check_due):
            return None

        self._timed(self._calls.prepare_for_eval, progress.global_step, prepare_rng)
        state["is_time_remaining"] = state["accumulated_submission_time"] < self._job.budget
        result = self._evaluate(eval_rng) if state["is_time_remaining"] else None
        if is_plateau_check_due:
            self._plateau_check.check(progress.global_step)
        started = time.perf_counter()
        self._record(result)
        state["accumulated_logging_time"] += time.perf_counter() - started
        return result

    def _timed(self, function: Callable[..., None], *args: object) -> None:
        def call() -> None:
            function(*args)
            self._wait()

        # All processes must agree on the time, since a schedule may depend on it.
        (elapsed,) = hosts.agree(self._clock.charge(function.__name__, call))
        self._progress.train_state["accumulated_submission_time"] += elapsed

    def _wait(self) -> None:
        jax.block_until_ready(self._calls.trees)

    def _update(self, data_rng: jax.Array, update_rng: jax.Array) -> None:
        step = self._progress.global_step
        batch = self._calls.data_selection(self._queue, step, data_rng)
        try:
            self._calls.update_params(batch, step, update_rng, self._progress.train_state)
        except spec.TrainingCompleteError as error:
            self._progress.stop_message = str(error)

    def _is_eval_due(self) -> bool:
        step, state = self._progress.global_step, self._progress.train_state
        if step == 1 or state["accumulated_submission_time"] >= self._job.budget:
            return True
        if self._job.eval_period_steps:
            return step % self._job.eval_period_steps == 0
        return time.time() - state["last_eval_time"] >= self._job.eval_period_sec

    def _evaluate(self, rng: jax.Array) -> dict[str, float]:
        job = self._job
        progress = self._progress
        state = self._progress.train_state
        started = time.perf_counter()
        metrics = self._workload.eval_model(
            job.eval_batch_size,
            self._calls.params,
            self._calls.model_state,
            rng,
            job.data_dir,
            None,
            progress.global_step,
        )
        result: dict[str, float] = hosts.on_first(dict, jax.device_get(metrics))
        if job.stops_at_target:
            state["validation_goal_reached"] |= bool(
                self._workload.has_reached_validation_target(result)
            )
            state["test_goal_reached"] |= bool(self._workload.has_reached_test_target(result))
        state["last_eval_time"] = time.time()
        state["accumulated_eval_time"] += time.perf_counter() - started
        progress.total_duration = time.perf_counter() - self._start
        result.update({name: value for name, value in state.items() if "accumulated" in name})
        result.update(
            score=state["accumulated_submission_time"], total_duration=progress.total_duration
        )
        if progress.echoed_batches or (self._calls.trial and self._calls.trial.echo):
            result.update(
                fresh_batches=progress.global_step, echoed_batches=progress.echoed_batches
            )
        self._calls.eval_results.append((progress.global_step, result))
        return result

    def _record(self, result: dict[str, float] | None) -> None:
        progress = self._progress
        if self._clear_folder:
            self._clear_folder()
            self._clear_folder = None
            self._start_writing()
        if result is not None:
            self._logger.append_scalar_metrics(
                result, progress.global_step, progress.preemption_count, is_eval=True
            )
        if self._job.save_checkpoints:
            saved = {
                "loop": dataclasses.asdict(progress),
                "rows": len(self._logger.rows),
                "hparams": self._configuration,
                "standstill": self._plateau_check.state,
            }
            trees = hosts.gathered(self._calls.trees)
            hosts.on_first(
                checkpoint.save,
                self._folder,
                progress.global_step,
                trees,
                saved,
                self._job.keeps_all_checkpoints,
            )
