"""Runs tasks in worker processes, and restarts those that die, hang or are preempted."""

import collections
import concurrent.futures
import functools
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from submissions.core.trial import SELF_TUNING_BUDGET

from ...errors import ShimError, is_disk_full
from ..store.folders import last_heartbeat, write_heartbeat
from .tasks import Task

SPARE_SECONDS = 60  # For what is off a trial's clock: loading, evaluating and saving.

_TOO_SHORT = "Its job reached the time limit before it saved anything. Raise --sbatch time=MINUTES."
_BEAT_SECONDS = 0.5
_LONGEST_POLL = 5  # After a longer gap the watcher was suspended, and perhaps its workers too.

# What a worker sends back: nothing, or why it gave up.
WorkerError = ShimError | OSError | None


class Interrupted(Exception):
    """The cluster ended a job from outside. The argument is true if its time limit was reached."""


class Handle(Protocol):
    """A handle controls the process of one started task."""

    def done(self) -> bool:
        """Returns whether the process has ended."""

    def is_queued(self) -> bool:
        """Returns whether the process is still waiting to start."""

    def result(self) -> WorkerError:
        """Returns what `work` returned, or raises `ChildProcessError` or `Interrupted`."""

    def cancel(self) -> None:
        """Ends the process."""


class Launcher(Protocol):
    """A launcher starts up to `slots` tasks at once, which are polled every `poll_seconds`."""

    slots: int
    poll_seconds: float

    def start(self, task: Task, slot: int) -> Handle:
        """Starts a task in one of the slots."""


def work(task: Task) -> WorkerError:
    """Runs a task in a worker, and returns the error that made it give up, if any."""
    if not logging.getLogger().handlers:  # Planning has shown the warnings.
        logging.getLogger().addHandler(logging.NullHandler())
    last_beat = 0.0

    def on_step(folder: Path, step: int, result: dict[str, float] | None) -> None:
        nonlocal last_beat
        if result is not None or time.monotonic() - last_beat > _BEAT_SECONDS:
            write_heartbeat(folder)
            last_beat = time.monotonic()

    try:
        task.run(lambda folder: functools.partial(on_step, folder))
    except (ShimError, OSError) as error:
        return error
    return None


def _saved_work(task: Task) -> set[Path]:
    ended, pending = task.status()
    checkpoints = pending.folder.glob("trial_*/checkpoint_*.zip") if pending else ()
    return {*(trial.folder for trial in ended), *checkpoints}


def _progress_marker(task: Task) -> tuple[int, int | None]:
    """Returns a value that changes whenever the task takes steps or ends a trial."""
    ended, pending = task.status()
    return len(ended), last_heartbeat(pending.folder) if pending else None


class _Worker:
    def __init__(self, task: Task, handle: Handle, stuck_after_sec: float | None) -> None:
        self.task, self.handle = task, handle
        self._patience = (
            stuck_after_sec or SELF_TUNING_BUDGET * task.subject.seconds + SPARE_SECONDS
        )
        self._sign = _progress_marker(task)
        self._silence = 0.0
        self._last_poll = time.monotonic()
        self.saved = _saved_work(task)

    def is_over(self) -> bool:
        sign = _progress_marker(self.task)
        now = time.monotonic()
        self._silence += min(now - self._last_poll, _LONGEST_POLL)
        if sign != self._sign or self.handle.is_queued():
            self._silence = 0
        self._sign, self._last_poll = sign, now
        return self.handle.done() or self._silence > self._patience

    def result(self) -> WorkerError:
        if self.handle.done():
            return self.handle.result()
        self.handle.cancel()
        raise ChildProcessError(
            f"It was stuck: it took no step for {self._patience:g} s, so its process was ended. "
            "If it only needs longer, raise --stuck_after_sec."
        )


def run_tasks(
    tasks: Sequence[Task],
    launcher: Launcher,
    on_poll: Callable[[list[Task]], None],
    stuck_after_sec: float | None = None,
) -> list[str]:
    """Runs the tasks to their end, and returns a message for each one that gave up.

    At each poll, `on_poll` gets the tasks that are running or have just ended.
    """
    waiting = collections.deque(task for task in tasks if task.status().pending)
    running: dict[int, _Worker] = {}
    task_errors = []
    try:
        while waiting or running:
            while waiting and len(running) < launcher.slots:
                slot = min(set(range(len(running) + 1)) - running.keys())
                task = waiting.popleft()
                running[slot] = _Worker(task, launcher.start(task, slot), stuck_after_sec)
            time.sleep(launcher.poll_seconds)
            active = [worker.task for worker in running.values()]
            for slot in [slot for slot, worker in running.items() if worker.is_over()]:
                task = running[slot].task
                try:
                    worker_error = running[slot].result()
                except Interrupted as interruption:
                    is_futile = interruption.args[0] and running[slot].saved == _saved_work(task)
                    worker_error = ShimError(_TOO_SHORT) if is_futile else None
                    if not is_futile and task.status().pending:
                        waiting.appendleft(task)
                except ChildProcessError as error:
                    worker_error = None
                    task.record_death(str(error))
                    if task.status().pending:
                        waiting.appendleft(task)
                del running[slot]
                if worker_error is not None:
                    if is_disk_full(worker_error):  # No other task would fare better.
                        raise worker_error
                    trial = task.status().pending
                    task_errors.append(
                        f"{trial.title}: {worker_error}" if trial else str(worker_error)
                    )
            on_poll(active)
    finally:
        with concurrent.futures.ThreadPoolExecutor(32) as pool:  # Each may wait for Slurm.
            list(pool.map(lambda worker: worker.handle.cancel(), running.values()))
    return task_errors
