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
import threadpoolctl

from ...declaring import Declared, option
from ...errors import ShimError
from ...garbage import collect_garbage_rarely
from .gpus import equal_part, visible_gpus, worker_variables
from .slurm import SlurmLauncher
from .tasks import Task
from .workers import SPARE_SECONDS, Handle, Launcher, WorkerError, run_tasks, work

_LOG = logging.getLogger(__name__)
_PRELOADED = ["algoperf_shim.runner.launch.study", "sklearn.metrics"]
_EXIT_SECONDS = 3
_SLURM_SLOTS = 100

OnPoll = Callable[[list[Task]], None]
Watch = Callable[[Sequence[Task]], contextlib.AbstractContextManager[OnPoll]]


def _work(task: Task, cores: list[int], variables: dict[str, str], parent: Connection) -> None:
    def leave_with_parent() -> None:
        parent.poll(None)  # It never writes, so this returns only when its end has closed.
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends us; that is no crash.
    threading.Thread(target=leave_with_parent, daemon=True).start()
    if cores and sys.platform == "linux":
        os.sched_setaffinity(0, cores)
        # LAPACK has counted all of the machine's cores, and its threads would wait for one another.
        threadpoolctl.threadpool_limits(len(cores))
    os.environ.update(variables)  # JAX reads them when it first asks for a device.
    collect_garbage_rarely()
    parent.send(work(task))


class _LocalHandle:
    def __init__(
        self, context: Any, task: Task, cores: list[int], variables: dict[str, str]
    ) -> None:
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(task, cores, variables, theirs))
        # A worker must not run the caller's script again, nor import from the working folder.
        main = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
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

    def result(self) -> WorkerError:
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
    """Runs each task in a process on this machine.

    Tasks that run side by side get cores and GPUs of their own, so that their times compare.
    """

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
        """Starts a task's process on the cores and GPUs of a slot."""
        cores = [self._cores[i] for i in equal_part(len(self._cores), self.slots, slot)]
        variables = worker_variables(self._gpus, self.slots, slot)
        return _LocalHandle(self._context, task, cores, variables)


class _Finished(NamedTuple):
    worker_error: WorkerError

    def done(self) -> bool:
        return True

    def is_queued(self) -> bool:
        return False

    def result(self) -> WorkerError:
        return self.worker_error

    def cancel(self) -> None:
        pass


class InProcess:
    """Runs each task in the calling process.

    A debugger then sees the trials, but a trial that kills its process ends the whole command.
    """

    slots, poll_seconds = 1, 0.0

    def start(self, task: Task, slot: int) -> Handle:
        """Runs the task to its end, and returns a handle that is already done."""
        return _Finished(work(task))


def _unwatched(tasks: Sequence[Task]) -> contextlib.AbstractContextManager[OnPoll]:
    return contextlib.nullcontext(lambda active: None)


@dataclasses.dataclass(frozen=True)
class Runner:
    """Calling a runner runs tasks, and returns a message for each one that gave up."""

    launcher: Launcher
    stuck_after_sec: float | None
    watch: Watch | None

    @property
    def slots(self) -> int:
        """Returns how many tasks may run at once."""
        return self.launcher.slots

    def __call__(self, tasks: Sequence[Task]) -> list[str]:
        with (self.watch or _unwatched)(tasks) as on_poll:
            return run_tasks(tasks, self.launcher, on_poll, self.stuck_after_sec)


@dataclasses.dataclass(kw_only=True)
class LaunchOptions(Declared):
    """These options say where a command's trials run."""

    launcher: Literal["local", "slurm"] = option(
        "local", "Run the trials on this machine, or as Slurm jobs."
    )
    jobs: int | None = option(
        None,
        "Run so many processes at once: by default 1, or 100 on Slurm. With 0, the trials run in "
        "the calling process.",
        at_least=0,
    )
    sbatch: Sequence[str] = option((), "Pass an option to sbatch as NAME=VALUE, such as gpus=1.")
    stuck_after_sec: float | None = option(
        None,
        "End a trial that takes no step for this long. The default is self-tuning's time budget "
        f"plus {SPARE_SECONDS} s.",
        at_least=1,
    )
    watch: Watch | None = option(
        None,
        "A function of the tasks. It returns a context that is entered while they run, and that "
        "gives a function to call with the running tasks at each poll.",
        flag=False,
    )

    def runner(self, root: Path) -> Runner:
        """Returns the runner for these options. Slurm's logs go into a folder below `root`."""
        if self.jobs != 0 and jax.config.jax_platforms != "cpu":
            # Planning opens the GPUs, whose memory the workers need.
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if self.launcher == "slurm":
            options = [self.sbatch] if isinstance(self.sbatch, str) else self.sbatch
            chosen: Launcher = SlurmLauncher(self.jobs or _SLURM_SLOTS, root / ".slurm", options)
        elif self.sbatch:
            raise ShimError("--sbatch needs --launcher=slurm.")
        else:
            chosen = InProcess() if self.jobs == 0 else LocalLauncher(self.jobs or 1)
        return Runner(chosen, self.stuck_after_sec, self.watch)


@dataclasses.dataclass
class Launch(LaunchOptions):
    """This holds the options on where trials run, for several calls: `Launch("slurm", 20)`."""

    launcher: Literal["local", "slurm"] = "local"
    jobs: int | None = None
