"""Starts a task's process: on this machine, or through Slurm."""

import contextlib
import functools
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..errors import ShimError
from ..files import JsonObject
from .gpus import equal_share, visible_gpus, worker_variables
from .tasks import Complaint, Handle, Task, work

_LOG = logging.getLogger(__name__)
_PRELOADED = ["algoperf_shim.runner.study", "sklearn.metrics"]
_EXIT_SECONDS = 3
_SQUEUE_SECONDS = 10
_RESULT_SECONDS = 30  # A shared file system may show a result some time after its job ends.


def _work(task: Task, cores: list[int], variables: dict[str, str], parent: Connection) -> None:
    def leave_with_parent() -> None:
        parent.poll(None)  # It never writes, so this returns only when its end has closed.
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends us; that is no crash.
    threading.Thread(target=leave_with_parent, daemon=True).start()
    if cores and sys.platform == "linux":
        os.sched_setaffinity(0, cores)
    os.environ.update(variables)  # JAX reads them when it first asks for a device.
    parent.send(work(task))


class _LocalHandle:
    def __init__(
        self, context: Any, task: Task, cores: list[int], variables: dict[str, str]
    ) -> None:
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(task, cores, variables, theirs))
        self._process.start()
        theirs.close()

    def done(self) -> bool:
        return self._pipe.poll() or not self._process.is_alive()

    def is_queued(self) -> bool:
        return False

    def result(self) -> Complaint:
        self._process.join(_EXIT_SECONDS)
        self.cancel()  # A thread that the submission left behind may keep it from ending.
        with contextlib.suppress(EOFError):
            if self._pipe.poll():
                return self._pipe.recv()
        raise ChildProcessError(f"Its process ended with status {self._process.exitcode}.")

    def cancel(self) -> None:
        self._process.kill()
        self._process.join(_EXIT_SECONDS)


class LocalLauncher:
    """Tasks that run side by side get cores and GPUs of their own, so their clocks compare."""

    poll_seconds = 0.1

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
        self._gpus = visible_gpus(os.environ)
        if 0 < len(self._gpus) < slots:
            _LOG.warning(
                "%d jobs will share %d GPUs, so their times can't be compared. Lower --jobs if you "
                "score by time.",
                slots,
                len(self._gpus),
            )
        # A fork server imports once for all tasks. It runs no JAX code, so forking it is safe.
        forks = "forkserver" in multiprocessing.get_all_start_methods()
        self._context = multiprocessing.get_context("forkserver" if forks else "spawn")
        self._context.set_forkserver_preload(_PRELOADED)

    def start(self, task: Task, slot: int) -> Handle:
        cores = [self._cores[i] for i in equal_share(len(self._cores), self.slots, slot)]
        variables = worker_variables(self._gpus, self.slots, slot)
        return _LocalHandle(self._context, task, cores, variables)


@functools.lru_cache(maxsize=1)
def _queued_jobs(tick: int) -> set[str] | None:
    """One query serves all jobs during a tick. It gives `None` if Slurm does not answer."""
    query = subprocess.run(["squeue", "--me", "-h", "-o", "%i"], capture_output=True, text=True)
    return None if query.returncode else set(query.stdout.split())


class _SlurmHandle:
    """It asks squeue: without Slurm's accounting, submitit never notices that a job died."""

    def __init__(self, job: Any) -> None:
        self._job = job
        self._last_seen = time.monotonic()

    def done(self) -> bool:
        if self._job.paths.result_pickle.exists():
            return True
        now = time.monotonic()
        queued = _queued_jobs(int(now / _SQUEUE_SECONDS))
        if queued is None or self._job.job_id in queued:
            self._last_seen = now
        return now - self._last_seen > _RESULT_SECONDS

    def is_queued(self) -> bool:
        return not self._job.paths.stdout.exists()

    def result(self) -> Complaint:
        from submitit.core.utils import FailedJobError, UncompletedJobError

        if self._job.paths.result_pickle.exists():
            with contextlib.suppress(FailedJobError, UncompletedJobError):
                return self._job.result()
        raise ChildProcessError(f"Slurm job {self._job.job_id} died; see {self._job.paths.stderr}.")

    def cancel(self) -> None:
        self._job.cancel(check=False)


class SlurmLauncher:
    """The nodes must see this Python environment, the data and the study's folder."""

    poll_seconds = 2.0

    def __init__(self, slots: int, log_dir: Path, parameters: JsonObject) -> None:
        self.slots = slots
        try:
            import submitit
        except ImportError:
            raise ShimError(
                "Slurm needs submitit, from the extra `slurm`. In the project's folder, run: "
                "pip install '.[slurm]'"
            ) from None
        try:
            self._executor = submitit.SlurmExecutor(log_dir)
        except RuntimeError:
            raise ShimError(
                "Slurm's srun was not found. Use a login node, or --launcher=local."
            ) from None
        self._executor.update_parameters(
            job_name="algoperf-shim", additional_parameters=parameters, time=60
        )

    def start(self, task: Task, slot: int) -> Handle:
        from submitit.core.utils import FailedJobError

        try:
            return _SlurmHandle(self._executor.submit(work, task))
        except FailedJobError as error:
            raise ShimError(f"sbatch refused the job; check --sbatch. {error}") from None
