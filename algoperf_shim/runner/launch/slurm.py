"""Starts a task's process through Slurm."""

import atexit
import contextlib
import functools
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import ShimError
from ...garbage import collect_garbage_rarely
from .tasks import Task
from .workers import Handle, Interrupted, WorkerError, work

_SQUEUE_SECONDS = 10
_RESULT_SECONDS = 30  # A shared file system may show a result some time after its job ends.
_INTERRUPTED = {"TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"}
_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY"}
_SHORT = {"t": "time", "J": "job_name", "N": "nodes", "p": "partition", "A": "account"}
_SHORT |= {"c": "cpus_per_task", "G": "gpus", "q": "qos", "C": "constraint", "w": "nodelist"}


@functools.lru_cache(maxsize=1)
def _states(tick: int) -> dict[str, str] | None:
    """Returns each Slurm job's state, or `None` if Slurm does not answer.

    The result is cached for one value of `tick`, so that one query serves all jobs.

    Without Slurm's accounting, submitit never notices that a job died, but squeue does.
    """
    command = ["squeue", "--me", "--all", "--states=all", "-h", "-o", "%i %T"]
    query = subprocess.run(command, capture_output=True, text=True)
    return None if query.returncode else dict(re.findall(r"(\S+) (\S+)", query.stdout))


def _work(task: Task) -> WorkerError:
    """Runs a task in a Slurm job, which ends at once if Slurm tells it to.

    The task then goes on from its last checkpoint in a new job.
    """
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    collect_garbage_rarely()
    return work(task)


class _SlurmHandle:
    def __init__(self, job: Any) -> None:
        self._job, self._state = job, "PENDING"
        self._last_alive = time.monotonic()

    def done(self) -> bool:
        now = time.monotonic()
        states = _states(int(now / _SQUEUE_SECONDS))
        if states is not None and self._job.job_id in states:
            self._state = states[self._job.job_id]
        if states is None or (self._job.job_id in states and self._state not in _ENDED):
            self._last_alive = now
        is_over = self._job.paths.result_pickle.exists() or self._state in _INTERRUPTED
        return is_over or now - self._last_alive > _RESULT_SECONDS

    def is_queued(self) -> bool:
        return self._state != "RUNNING"

    def result(self) -> WorkerError:
        from submitit.core.utils import FailedJobError, UncompletedJobError

        self.cancel()  # Slurm may yet put a preempted job back in its queue.
        if self._job.paths.result_pickle.exists():
            with contextlib.suppress(FailedJobError, UncompletedJobError):
                return self._job.result()
        if self._state in _INTERRUPTED:
            raise Interrupted(self._state == "TIMEOUT")
        raise ChildProcessError(
            f"Slurm job {self._job.job_id} died as {self._state}; see {self._job.paths.stderr}."
        )

    def cancel(self) -> None:
        self._job.cancel(check=False)


class SlurmLauncher:
    """Runs each task as a Slurm job.

    The nodes must see this Python environment, the data and the study's folder.
    """

    poll_seconds = 2.0

    def __init__(self, slots: int, log_dir: Path, sbatch: Sequence[str]) -> None:
        self.slots = slots
        own = _parameters(sbatch)
        # The path stands in an #SBATCH comment, and the shell would run what follows a line break.
        if re.search(r"[\r\n]", folder := str(log_dir.absolute().parent)):
            raise ShimError(
                f"Slurm can't use the folder {folder!r}, whose path has a line break. Choose "
                "another --experiment_dir."
            )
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
        # A folder named `submissions` where the user works must not hide ours.
        root = shlex.quote(str(Path(__file__).resolve().parents[3]))
        setup = [f'export PYTHONSAFEPATH=1 PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{root}']
        self._executor.update_parameters(
            job_name="algoperf-shim", time=60, setup=setup, additional_parameters=own
        )

    @functools.cached_property
    def _clean_up_input(self) -> Any:
        """Returns the input of a process that cancels the jobs written to it when this one ends.

        It works even if this process is killed. Without a job it must not call scancel, which
        would then cancel every job that matches the user's SCANCEL_* variables.
        """
        quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "text": True}
        command = ["xargs", "--no-run-if-empty", "scancel", "--quiet"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **quiet)
        atexit.register(process.communicate)
        return process.stdin

    def start(self, task: Task, slot: int) -> Handle:
        """Submits a task's job, and registers it with the clean-up process."""
        from submitit.core.utils import FailedJobError

        clean_up_input = self._clean_up_input
        try:
            job = self._executor.submit(_work, task)
        except FailedJobError as error:
            raise ShimError(f"sbatch refused the job; check --sbatch. {error}") from None
        print(job.job_id, file=clean_up_input, flush=True)
        return _SlurmHandle(job)


def _parameters(sbatch: Sequence[str]) -> dict[str, str | bool]:
    """Parses the --sbatch options into submitit's spelling, so that they replace our defaults."""
    found: dict[str, str | bool] = {}
    for option in sbatch:
        name, _, value = option.lstrip("-").partition("=")
        if not (re.fullmatch(r"[A-Za-z][\w-]*", name) and value.isprintable()):
            raise ShimError(f"--sbatch has {option!r}. Give NAME=VALUE on one line, as in gpus=1.")
        name = _SHORT.get(name, name.replace("-", "_"))
        if len(name) == 1:
            raise ShimError(f"--sbatch has {option!r}. Give the option's long name.")
        found["open-mode" if name == "open_mode" else name] = value or True
    return found
