"""Starts a task's process on this machine, and chooses between that and Slurm."""

import contextlib
import dataclasses
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple
from unittest import mock

import jax

from ...errors import ShimError
from ..trial.compiles import forget_compiles
from .gpus import equal_share, visible_gpus, worker_variables
from .slurm import SlurmLauncher
from .tasks import Complaint, Handle, Launcher, Task, run_tasks, work

_LOG = logging.getLogger(__name__)
_PRELOADED = ["algoperf_shim.runner.launch.study", "sklearn.metrics"]
_EXIT_SECONDS = 3
_SLURM_SLOTS = 100

Watch = Callable[[Sequence[Task]], contextlib.AbstractContextManager[Callable[[list[Task]], None]]]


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
        # A worker must not run the caller's script again, nor import from the working folder.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            with mock.patch.dict(os.environ, PYTHONSAFEPATH="1"):
                self._process.start()
        finally:
            sys.modules["__main__"] = main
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


class _Finished(NamedTuple):
    complaint: Complaint

    def done(self) -> bool:
        return True

    def is_queued(self) -> bool:
        return False

    def result(self) -> Complaint:
        return self.complaint

    def cancel(self) -> None:
        pass


class InProcess:
    """A debugger sees the trials, but one that takes its process down takes the command too."""

    slots, poll_seconds = 1, 0.0

    def start(self, task: Task, slot: int) -> Handle:
        forget_compiles()
        return _Finished(work(task))


@dataclasses.dataclass(frozen=True)
class Launch:
    """Where trials run.

    Attributes:
        launcher: On this machine, or through Slurm.
        jobs: The processes that run at once; by default 1, or 100 on Slurm. With 0, trials run in
            the caller's own process.
        sbatch: Options for sbatch, each as NAME=VALUE.
        stuck_after_sec: A trial that takes no step for so long is ended. By default that is its
            budget and a minute.
        watch: Is given the tasks. The result is entered while they run, and hears of each poll.
    """

    launcher: Literal["local", "slurm"] = "local"
    jobs: int | None = None
    sbatch: Sequence[str] = ()
    stuck_after_sec: float | None = None
    watch: Watch = lambda tasks: contextlib.nullcontext(lambda active: None)

    def runner(self, root: Path) -> Callable[[Sequence[Task]], list[str]]:
        """The result runs tasks, and returns why any gave up."""
        if (
            self.jobs != 0 and jax.config.jax_platforms != "cpu"
        ):  # Planning opens the GPUs, whose memory the workers need.
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if self.launcher == "slurm":
            chosen: Launcher = SlurmLauncher(
                self.jobs or _SLURM_SLOTS, root / ".slurm", self.sbatch
            )
        elif self.sbatch or self.launcher != "local":
            raise ShimError(
                "--sbatch needs --launcher=slurm, and the only other launcher is local."
            )
        else:
            chosen = InProcess() if self.jobs == 0 else LocalLauncher(self.jobs or 1)

        def run(tasks: Sequence[Task]) -> list[str]:
            with self.watch(tasks) as on_poll:
                return run_tasks(tasks, chosen, on_poll, self.stuck_after_sec)

        return run
