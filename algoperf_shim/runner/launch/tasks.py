"""A task is the work of one process: trials of one submission on one workload.

A study and a search differ only in how they choose those trials. Either one asks for each result
by the trial's identity, and the task takes it from the store or else runs the trial.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ...errors import ShimError
from ...workloads import data_digest, prepare_data
from ..plan.job import Pruner, make_job, set_fact
from ..plan.loading import load_submission, load_workload
from ..plan.options import Options
from ..plan.search_space import Configuration
from ..store import identity as store
from ..store.folders import claim
from ..store.identity import Identity, Stored
from ..trial.loop import OnStep
from ..trial.progress import STOPPED_EARLY, Outcome
from .experiment import crash_recorded, record_crash, run_trial
from .subjects import Subject

_NO_TIME_LIMIT = 1e9  # Seconds. Where no time is scored, a busy machine must not change a result.


@dataclasses.dataclass(frozen=True)
class Planned:
    """A planned trial holds all that is needed to run it, or to find its stored result.

    Attributes:
        folder: The workload's folder, in which the trial gets a number when it starts.
        pruner: It may end the trial early. A stored trial that was ended early serves only if
            `would_prune` accepts its outcome.
        duplicate_index: How many earlier trials of its folder have the same identity.
    """

    title: str
    folder: Path
    options: Options
    configuration: Configuration | None
    identity: Identity
    pruner: Pruner | None = None
    would_prune: Callable[[Outcome], bool] | None = None
    duplicate_index: int = 0

    def is_served_by(self, stored: Stored) -> bool:
        """Returns whether a stored trial has the result that this one would give."""
        if stored.identity != self.identity or stored.outcome is None:
            return False
        if stored.outcome.ending == STOPPED_EARLY:
            return bool(self.would_prune and self.would_prune(stored.outcome))
        limit = self.options.max_global_steps
        return store.is_finished(stored.outcome, limit) and stored.outcome.steps <= (limit or 0)


class Ended(NamedTuple):
    """An ended trial comes with its folder and its outcome."""

    trial: Planned
    folder: Path
    outcome: Outcome


ResultOf = Callable[[Planned], Ended]


class Effort(NamedTuple):
    """An effort counts trials and their steps."""

    trials: int
    steps: int


def effort_of(trials: Iterable[Planned]) -> Effort:
    """Returns the number of these trials and the sum of their step limits."""
    steps = [trial.options.max_global_steps or 0 for trial in trials]
    return Effort(len(steps), sum(steps))


class Procedure(Protocol):
    """A procedure chooses the trials of a task. It is a fixed list or a search."""

    def follow(self, result_of: ResultOf) -> object:
        """Asks for the trials in turn. Which ones it asks for depends on the results alone."""

    def expected(self, ended: Sequence[Ended]) -> Effort:
        """Estimates its whole effort, given the trials that have ended."""


class Listed(NamedTuple):
    """This is the procedure of a study, whose trials are known beforehand."""

    trials: Sequence[Planned]

    def follow(self, result_of: ResultOf) -> list[Ended]:
        """Asks for each trial in turn, and returns their results."""
        return [result_of(trial) for trial in self.trials]

    def expected(self, ended: Sequence[Ended]) -> Effort:
        """Returns the effort of all the listed trials."""
        return effort_of(self.trials)


class NotEnded(Exception):
    """The store has no result for the trial that is its argument."""


class Results:
    """Finds the results of trials in their folders. It reads each outcome once."""

    def __init__(self) -> None:
        self._read: dict[Path, dict[Path, tuple[int, Stored]]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Results, ()

    def find(self, trial: Planned) -> Ended | None:
        """Returns the stored result of a trial, or `None` if it has none."""
        return self._among_read(trial) or self._among_read(trial, refresh=True)

    def result_of(self, trial: Planned) -> Ended:
        """Returns the stored result of a trial, or raises `NotEnded`."""
        if (found := self.find(trial)) is None:
            raise NotEnded(trial)
        return found

    def _among_read(self, trial: Planned, refresh: bool = False) -> Ended | None:
        known = self._read.get(trial.folder, {})
        if refresh:
            before = known
            known = {}
            for path in store.trial_folders(trial.folder):
                with contextlib.suppress(FileNotFoundError):
                    written = (path / "outcome.json").stat().st_mtime_ns
                    is_known = path in before and before[path][0] == written
                    known[path] = before[path] if is_known else (written, store.read_stored(path))
            self._read[trial.folder] = known
        serving = [stored for _, stored in known.values() if trial.is_served_by(stored)]
        for stored in serving[trial.duplicate_index :]:
            assert stored.outcome is not None
            return Ended(trial, stored.folder, stored.outcome)
        return None


class Status(NamedTuple):
    """A task's status lists the trials that have ended, and the next one."""

    ended: list[Ended]
    pending: Planned | None  # The trial that is running or would run next.


class Task:
    """A task runs the trials that a procedure chooses, for one submission and workload."""

    def __init__(self, subject: Subject, procedure: Procedure) -> None:
        self.subject = subject
        self.procedure = procedure
        self.results = Results()
        self._status: Status | None = None

    def __reduce__(self) -> tuple[type, tuple[Subject, Procedure]]:
        return Task, (self.subject, self.procedure)

    def status(self) -> Status:
        """Returns the ended trials and the next one, by replaying the procedure on the store.

        The answer is cached until the pending trial has ended.
        """
        known = self._status
        if known and not (known.pending and self.results.find(known.pending)):
            return known
        ended: dict[Path, Ended] = {}

        def result_of(trial: Planned) -> Ended:
            found = self.results.result_of(trial)
            ended.setdefault(found.folder, found)
            return found

        pending = None
        try:
            self.procedure.follow(result_of)
        except NotEnded as missing:
            pending = missing.args[0]
        self._status = Status(list(ended.values()), pending)
        return self._status

    def expected(self) -> Effort:
        """Estimates the trials and steps of the whole task."""
        ended, pending = self.status()
        return self.procedure.expected(ended) if pending else effort_of(x.trial for x in ended)

    def record_death(self, reason: str) -> None:
        """Records the running trial as crashed after its process died, so that the rest go on."""
        if trial := self.status().pending:
            with claim(trial.folder, resume=True, overwrite=False, wait=True):
                if self.results.find(trial) is None:
                    record_crash(_folder_for(trial), trial.identity, reason)

    def run(self, on_step: Callable[[Path], OnStep]) -> None:
        """Runs the trials that have no result.

        `on_step` is called with the workload's folder, and returns the callback for each step.
        """
        subject = self.subject
        submission = load_submission(subject.submission)
        name, workload = load_workload(subject.workload)
        time_limit = workload.max_allowed_runtime_sec
        usual = {fact: getattr(workload, fact, None) for fact in ("step_hint", "max_global_steps")}

        @functools.cache
        def check_version(data_dir: str) -> None:
            data = data_digest(workload, prepare_data(workload, data_dir))
            if not subject.is_unchanged(data):
                raise ShimError(
                    "The submission, the workload or its data is not what it was when the command "
                    "began. Run the command again, and let a workload make its data from a fixed "
                    "seed."
                )

        def run_missing(trial: Planned) -> None:
            options = trial.options
            folder = _folder_for(trial)
            check_version(str(options.data_dir or ""))
            limit = time_limit if options.timed else _NO_TIME_LIMIT
            for fact, value in (usual | {"max_allowed_runtime_sec": limit}).items():
                if value is not None:
                    set_fact(workload, fact, value)
            job = make_job(options, submission, loaded=(name, workload))
            with crash_recorded(folder, trial.identity):
                run_trial(
                    dataclasses.replace(job, pruner=trial.pruner),
                    folder=folder,
                    options=options,
                    configuration=trial.configuration,
                    identity=trial.identity,
                    origin=subject.origin,
                    on_step=on_step(trial.folder),
                )

        def result_of(trial: Planned) -> Ended:
            if self.results.find(trial) is None:
                with claim(trial.folder, resume=True, overwrite=False, wait=True):
                    if self.results.find(trial) is None:  # Another command may have run it.
                        run_missing(trial)
            return self.results.result_of(trial)

        self.procedure.follow(result_of)


def _folder_for(trial: Planned) -> Path:
    """Returns the folder of the same trial if that has steps left, and else a new one."""
    limit = trial.options.max_global_steps
    for stored in store.stored_in(trial.folder):
        has_steps_left = stored.outcome is None or not store.is_finished(stored.outcome, limit)
        if stored.identity in (None, trial.identity) and has_steps_left:
            return stored.folder
    return store.free_folder(trial.folder)
